-- Every version of every order, with when it began and ended.
CREATE OR REFRESH STREAMING TABLE shop.silver.order_history
  TRIGGER ON UPDATE AT MOST EVERY INTERVAL 5 SECONDS
  TBLPROPERTIES ('refresh.wait_after_last_change' = '3 seconds', 'refresh.max_wait' = '1 minute');

CREATE FLOW order_versions AS AUTO CDC INTO shop.silver.order_history
FROM SNAPSHOT (SELECT order_id, product, amount FROM shop.raw.orders)
KEYS (order_id) STORED AS SCD TYPE 2;
