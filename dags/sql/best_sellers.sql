CREATE OR REPLACE MATERIALIZED VIEW shop.gold.best_sellers
  TRIGGER ON UPDATE AT MOST EVERY INTERVAL 5 SECONDS
AS SELECT product, sum(amount) AS revenue, rank() OVER (ORDER BY sum(amount) DESC) AS place
FROM shop.silver.sales
GROUP BY product;
