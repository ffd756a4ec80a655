CREATE OR REPLACE MATERIALIZED VIEW shop.gold.daily_revenue
  TRIGGER ON UPDATE AT MOST EVERY INTERVAL 5 SECONDS
AS SELECT order_date, count(*) AS orders, sum(amount) AS revenue
FROM shop.silver.sales
GROUP BY order_date;
