"""The shop's till: a process that commits orders, and knows nothing of Airflow.

Usage: ``python -m airflow_refresh_provider.demo.orders TABLE_FOLDER [COMMITS]``
"""

from __future__ import annotations

import random
import sys
import time
from datetime import date, timedelta
from decimal import Decimal

import pyarrow as pa
from deltalake import write_deltalake

ORDERS_PER_COMMIT = 20
_PRICES = {"coffee": Decimal("3.50"), "tea": Decimal("2.80"), "cake": Decimal("4.20"), "sandwich": Decimal("6.90")}


def commit_orders(table: str) -> None:
    products = random.choices(list(_PRICES), k=ORDERS_PER_COMMIT)
    orders = {
        "order_date": [date.today() - timedelta(days=index % 3) for index in range(ORDERS_PER_COMMIT)],
        "product": products,
        "amount": pa.array([_PRICES[product] for product in products], pa.decimal128(10, 2)),
    }
    write_deltalake(table, pa.table(orders), mode="append")


if __name__ == "__main__":
    for _ in range(int(sys.argv[2]) if len(sys.argv) > 2 else 1):
        commit_orders(sys.argv[1])
        time.sleep(0.4)
