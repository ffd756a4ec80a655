-- Waits until orders have been quiet for 3 seconds, so that a burst of commits becomes one run.
CREATE OR REPLACE MATERIALIZED VIEW shop.silver.sales
  COMMENT 'Orders that were paid for'
  TRIGGER ON UPDATE AT MOST EVERY INTERVAL 5 SECONDS
  TBLPROPERTIES ('refresh.wait_after_last_change' = '3 seconds', 'refresh.max_wait' = '1 minute')
AS SELECT order_date, product, amount
FROM shop.raw.orders
WHERE amount > 0;
