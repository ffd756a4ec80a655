"""Random queries over the tables a, b and c, in SQL that PostgreSQL, DuckDB and Databricks all read.

Each rule gives a query with the tables' own columns, so any rule can read any other's result. No result depends on the
order of rows: ties are broken, and floats are quarters, which add up exactly.
"""

from decimal import Decimal

COLUMNS = ("k", "j", "tag", "price", "x")
ALL = ", ".join(COLUMNS)
FILTERS = ["k > 1", "tag <> 'b'", "price >= 0.2 OR j IS NULL", "x < 1", "k <> j", "coalesce(j, 0) < 3"]


def draw_rows(chance, count):
    def draw():
        values = (
            *(chance.randint(1, 4), chance.randint(1, 3), chance.choice("aAb")),
            *(Decimal(chance.randint(1, 30)).scaleb(-2), chance.randint(-4, 8) / 4),
        )
        return tuple(None if chance.random() < 0.15 else value for value in values)

    rows = [draw() for _ in range(count)]
    return rows + rows[: chance.randint(0, 1)]


class Grammar:
    def __init__(self, chance, dialect):
        self.chance, self.pick, self.dialect, self.ctes = chance, chance.choice, dialect, []

    def query(self):
        rules = [self.joined] * 3 + [self.grouped, self.report] * 2 + self.rules()
        body = self.pick(rules)(self.pick([0, 1, 1, 2]))
        return f"WITH {', '.join(self.ctes)} {body}" if self.ctes else body

    def rules(self):
        return [
            *(self.filtered, self.joined, self.tested, self.tested, self.scalar, self.grouped),
            *(self.distinct, self.windowed, self.latest, self.combined, self.limited),
        ]

    def table(self, depth):
        if depth <= 0 or self.chance.random() < 0.35:
            return self.pick(["a", "b", "c", *(f"w{n}" for n in range(len(self.ctes)))])
        query = self.pick(self.rules())(depth - 1)
        if self.chance.random() < 0.7:
            return f"({query})"
        self.ctes.append(f"w{len(self.ctes)} AS ({query})")
        return f"w{len(self.ctes) - 1}"

    def where(self, alias=None):
        condition = self.pick(FILTERS)
        for column in COLUMNS if alias else ():
            condition = condition.replace(f"{column} ", f"{alias}.{column} ").replace(
                f"({column},", f"({alias}.{column},"
            )
        return f"({condition.replace('<> j', f'<> {alias}.j') if alias else condition})"

    def on(self, left, right):
        one, other = self.pick("kkj"), self.pick("kkj")
        equal = f"{left}.{one} = {right}.{other}"
        return self.pick(
            [
                *[equal] * 4,
                f"{equal} AND {left}.tag = {right}.tag",
                f"{equal} AND {self.where(self.pick([left, right]))}",
                f"{equal} AND {left}.price < {right}.price",
                f"coalesce({left}.{one}, 1) = {right}.{other} + 1",
            ]
        )

    def filtered(self, depth):
        outputs = self.pick(["*", ALL, "j AS k, k AS j, lower(tag) AS tag, price + price AS price, -x + 1 AS x"])
        return f"SELECT {outputs} FROM {self.table(depth)} AS s WHERE {self.where()}"

    def joined(self, depth):
        aliases, tables = ["t0"], f"{self.table(depth)} AS t0"
        for alias in ["t1", "t2"][: self.pick([1, 1, 2])]:
            kind, other = self.pick(["JOIN"] * 3 + ["LEFT JOIN"] * 3 + ["RIGHT JOIN", "FULL JOIN"]), self.pick(aliases)
            on = self.on(other, alias)
            if kind == "JOIN" and self.chance.random() < 0.2:
                on = self.pick([f"{other}.k < {alias}.j", f"{other}.k IS NOT DISTINCT FROM {alias}.k"])
            tables += f" {kind} {self.table(depth - 1)} AS {alias} " + (
                "USING (k)" if self.chance.random() < 0.15 and alias == "t1" else f"ON {on}"
            )
            aliases.append(alias)
        outputs = ", ".join(f"{self.pick(aliases)}.{column}" for column in COLUMNS)
        return f"SELECT {outputs} FROM {tables} {self.pick(['', '', f'WHERE {self.where(self.pick(aliases))}'])}"

    def tested(self, depth):
        outer, inner, on = self.table(depth), f"FROM {self.table(depth)} AS i", self.on("o", "i")
        nested = f"EXISTS (SELECT 1 FROM {self.pick('abc')} AS n WHERE {self.on('i', 'n')})"
        joined = f"{inner} {self.pick(['', 'LEFT '])}JOIN c AS n ON {self.on('i', 'n')}"
        test = self.pick(
            [
                f"EXISTS (SELECT * {inner} WHERE {on})",
                f"NOT EXISTS (SELECT 1 {inner} WHERE {on})",
                f"EXISTS (SELECT 1 {inner} WHERE {on} AND {self.pick(['', 'NOT '])}{nested})",
                f"EXISTS (SELECT 1 {joined} WHERE {on} AND coalesce(n.x, 0) < 1)",
                f"o.k IN (SELECT j {inner} WHERE {self.where()})",
                f"o.k NOT IN (SELECT j {inner} WHERE x > 1)",
                f"o.j NOT IN (SELECT i.j {inner} WHERE {on})",
                f"o.tag = 'a' OR o.k IN (SELECT k {inner} GROUP BY k HAVING count(*) > 1)",
                f"o.price > (SELECT avg(i.price) {inner} WHERE {on})",
                f"o.x >= (SELECT max(x) - 1 {inner})",
            ]
        )
        return f"SELECT {ALL} FROM {outer} AS o WHERE {test}"

    def scalar(self, depth):
        outer, inner = self.table(depth), f"FROM {self.table(depth)} AS i WHERE {self.on('o', 'i')}"
        j, x = self.pick(
            [
                (f"CAST((SELECT count(*) {inner}) AS INT)", "x"),
                ("j", f"(SELECT sum(i.x) {inner})"),
                (f"(SELECT i.j {inner} ORDER BY i.price, i.j LIMIT 1)", "x"),
                (f"CASE WHEN EXISTS (SELECT 1 {inner}) THEN 1 END", "x"),
            ]
        )
        return f"SELECT k, {j} AS j, tag, price, {x} AS x FROM {outer} AS o"

    def grouped(self, depth):
        keys = self.pick([["k"], ["k"], ["k", "tag"], ["tag"], []])
        j = self.pick(
            ["count(*)", "count(j)", "sum(j)", "max(j)", "count(DISTINCT j)", "count(*) FILTER (WHERE x > 0)"]
        )
        outputs = [
            "k" if "k" in keys else "min(k) AS k",
            f"CAST({j} AS INT) AS j",
            "tag" if "tag" in keys else "max(tag) AS tag",
            f"{self.pick(['sum(price)', 'min(price)', 'sum(CASE WHEN j > 1 THEN price ELSE 0 END)'])} AS price",
            f"{self.pick(['sum(x)', 'max(x)'])} AS x",
        ]
        grouping = self.pick(["{}"] * 5 + ["ROLLUP ({})"]).format(", ".join(keys))
        having = self.pick(["", "", " HAVING count(*) > 1", " HAVING sum(price) > 0.2 OR min(j) = 1"])
        return (
            f"SELECT {', '.join(outputs)} FROM {self.table(depth)} AS s{f' GROUP BY {grouping}' * bool(keys)}{having}"
        )

    def report(self, depth):
        """For the outermost query alone, since it has other columns, and averages that aren't exact."""
        key = self.pick(["k", "coalesce(tag, 'none')", "k + j", "x", "price"])
        measures = [
            "count(*)",
            "avg(j)",
            "avg(price)",
            "avg(x)",
            "sum(price * j)",
            "sum(DISTINCT j)",
            "sum(j) * 2 - count(tag)",
        ]
        measures += ["bool_or(j > 1)", "var_pop(x)", "percentile_cont(0.5) WITHIN GROUP (ORDER BY x)", "bit_or(j)"]
        outputs = [f"{measure} AS m{n}" for n, measure in enumerate(self.chance.sample(measures, self.pick([1, 2, 3])))]
        if self.chance.random() < 0.2:
            outputs.append("rank() OVER (ORDER BY count(*)) AS place")
        return f"SELECT {key} AS g, {', '.join(outputs)} FROM {self.table(depth)} AS s GROUP BY {self.pick([key, 'g', '1'])}"

    def distinct(self, depth):
        return f"SELECT DISTINCT k, j, tag, {self.pick(['price', 'round(price, 1) AS price'])}, x * x AS x FROM {self.table(depth)} AS s"

    def windowed(self, depth):
        keys = self.pick(["k", "k, tag", "k + j"])
        j = self.pick(
            [
                f"rank() OVER (PARTITION BY {keys} ORDER BY price)",
                f"count(*) OVER (PARTITION BY j{self.pick(['', ', k'])})",
            ]
        )
        return f"SELECT k, CAST({j} AS INT) AS j, tag, sum(price) OVER (PARTITION BY {keys}) AS price, x FROM {self.table(depth)} AS s"

    def latest(self, depth):
        key, table = self.pick(["k", "tag"]), self.table(depth)
        number = f"row_number() OVER (PARTITION BY {key} ORDER BY x DESC, {ALL})"
        if self.chance.random() < 0.6:
            return f"SELECT {ALL} FROM (SELECT *, {number} AS n FROM {table} AS s) AS ranked WHERE {self.pick(['n = 1', 'n <= 2'])}"
        if self.dialect == "postgres":
            if "LIMIT" in "".join([table, *self.ctes]):  # DISTINCT ON is refused over sorted rows.
                return f"SELECT {ALL} FROM (SELECT *, {number} AS n FROM {table} AS s) AS ranked WHERE n = 1"
            return f"SELECT DISTINCT ON ({key}) * FROM {table} AS s ORDER BY {key}, x DESC, {ALL}"
        return f"SELECT * FROM {table} AS s QUALIFY {number} = 1"

    def combined(self, depth):
        operator = self.pick(["UNION ALL", "UNION ALL", "UNION", "INTERSECT", "EXCEPT", "EXCEPT ALL", "INTERSECT ALL"])
        outputs = self.pick([ALL, "k, j, 'a' AS tag, 0.5 AS price, x - x AS x"])
        return f" {operator} ".join(f"SELECT {outputs} FROM {self.table(depth)} AS s" for _ in range(2))

    def limited(self, depth):
        order = f"{self.pick(['price DESC', 'k + j', '5'])}, {ALL}"
        first = f"SELECT {ALL} FROM {self.table(depth)} AS s ORDER BY {order} LIMIT {self.pick([1, 3, 8])}"
        return first + self.pick(["", "", " OFFSET 1"])
