resources:
  jobs:
    orders_job:
      trigger:
        table_update:
          table_names: ["${var.catalog}.raw.orders"]
          wait_after_last_change_seconds: 5
      tasks:
        - task_key: count_orders
          notebook_task: { notebook_path: ./count_orders }
        - task_key: any_orders
          depends_on: [{ task_key: count_orders }]
          condition_task: { op: GREATER_THAN, left: "{{tasks.count_orders.values.orders}}", right: "0" }
        - task_key: publish
          depends_on: [{ task_key: any_orders, outcome: "true" }]
          notebook_task: { notebook_path: ./publish }
variables:
  catalog: { default: shop }
