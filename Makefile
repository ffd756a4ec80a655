PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
POSTGRES_VERSIONS ?= 13 15 18
# The floor in pyproject.toml.
OLDEST_SQLGLOT := 30.15.0
# Left to itself, the resolver takes an older Airflow for the sake of a newer FastAPI.
AIRFLOW ?= 'apache-airflow>=3.4'
TEST_POSTGRES = CI=true $(BIN)/pytest --numprocesses 2 -m "postgres and not warehouses" $(ARGS)

.PHONY: demo test test-slow test-postgres test-stand-ins test-warehouses test-spark test-oldest-sqlglot test-full quick lint soak test-matrix spark-answers bench bytecode

demo: $(VENV)/.lakehouse
	$(BIN)/airflow refresh demo $(ARGS)

# Tests that start an Airflow share one worker, so there is only ever one.
test: $(VENV)/.dev bytecode
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow and not warehouses" $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/.dev-fab bytecode
	$(BIN)/pytest -m "slow and not warehouses" $(ARGS)

# Other versions come from conda-forge, with micromamba.
test-postgres: $(VENV)/.dev $(POSTGRES_VERSIONS:%=.venv-postgres-%/bin/postgres)
	for version in $(POSTGRES_VERSIONS); do PATH="$(CURDIR)/.venv-postgres-$$version/bin:$$PATH" $(TEST_POSTGRES) || exit; done
	THROUGH_PGBOUNCER=1 $(TEST_POSTGRES)

test-stand-ins: .venv-warehouses/.installed
	CI=true .venv-warehouses/bin/pytest --numprocesses 2 -m "warehouses and not slow" $(ARGS)

# Also real MySQL, Trino and dbt, and Azure's emulator.
test-warehouses: .venv-warehouses/.installed .venv-mysql .venv-trino .venv-azurite .venv-dbt
	CI=true .venv-warehouses/bin/pytest -m warehouses $(ARGS)

# Real Spark, with two executors. It needs Java 17.
test-spark: $(VENV)/.dev .venv-spark
	CI=true SPARK_SERVER=spark $(BIN)/pytest -m spark $(ARGS)

# The tests that lean most on sqlglot. `make test-matrix ARGS=lowest` runs the others on it too.
test-oldest-sqlglot: $(VENV)/.dev .venv-sqlglot-$(OLDEST_SQLGLOT)
	PYTHONPATH=$(CURDIR)/.venv-sqlglot-$(OLDEST_SQLGLOT) $(BIN)/pytest --numprocesses 2 -m "not slow" $(ARGS) \
		tests/definitions/test_definitions.py tests/sql/test_dialects.py tests/sql/test_sqlglot_versions.py tests/sql/spark \
		tests/sql/test_clock.py tests/incremental/test_maintenance.py

test-full:
	$(MAKE) test
	$(MAKE) test-slow
	$(MAKE) test-postgres
	$(MAKE) test-warehouses
	$(MAKE) test-spark
	$(MAKE) test-matrix

quick: $(VENV)/.dev
	$(BIN)/pytest tests/definitions tests/timing tests/watching tests/sql/test_*.py tests/refresh/test_decide.py \
		tests/incremental/test_rules.py tests/incremental/test_planning.py tests/incremental/test_events.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.dev
	SOAK_SEEDS="1 2 3" SOAK_ROUNDS=5 $(BIN)/pytest tests/resilience/test_soak.py $(ARGS)

test-matrix: $(BIN)/uv
	$(BIN)/python tests/matrix.py $(ARGS)

# Asks real Spark for the answers to new cases in tests/sql/spark/cases. It needs Java 17.
spark-answers: .venv-spark
	.venv-spark/bin/python -m tests.sql.spark.ask_spark

bench: $(VENV)/.dev .venv-dagster/bin/dagster-daemon .venv-dlt/bin/dlt .venv-spark bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# As pip does on installing. Under PYTHONDONTWRITEBYTECODE, each task and command would compile the package again.
bytecode: | $(BIN)/uv
	$(BIN)/python -m compileall -q airflow_refresh_provider

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# Installs the extra of that name.
$(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$*]' $(AIRFLOW)
	touch $@

.venv-postgres-%/bin/postgres:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-postgres-$* --channel conda-forge postgresql=$*

.venv-mysql .venv-trino: .venv-%:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge $*-server

.venv-spark: | $(BIN)/uv
	$(PYTHON) -m venv $@
	$(BIN)/uv pip install --quiet --python $@/bin/python pyspark

.venv-sqlglot-%: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --target $@ sqlglot==$*

.venv-azurite:
	npm install --silent --prefix $@ azurite

# From 1.12, installing dbt downloads a parser from GitHub.
.venv-dbt: | $(BIN)/uv
	$(PYTHON) -m venv $@
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@/bin/python dbt-postgres 'dbt-core<1.12'

.venv-warehouses/.installed: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv .venv-warehouses
	$(BIN)/uv pip install --quiet --python .venv-warehouses/bin/python --editable '.[dev-warehouses]' $(AIRFLOW)
	touch $@

.venv-dagster/bin/dagster-daemon: | $(BIN)/uv
	$(PYTHON) -m venv .venv-dagster
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-dagster/bin/python dagster 'psycopg[binary]'

.venv-dlt/bin/dlt: | $(BIN)/uv
	$(PYTHON) -m venv .venv-dlt
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-dlt/bin/python 'dlt[deltalake,sql-database]' connectorx 'psycopg[binary]'
