-- rows (s): '12' ; ' -7 ' ; '+3' ; '12.7' ; '1e3' ; '1_000' ; '0x10' ; '' ; 'n/a' ; '300' ; '99999999999' ; '.5' ; '5.' ; '1.005' ; 'NaN' ; '-inf' ; '1.5d' ; '1,5' ; '\t4\n' ; '5e-7' ; NULL
try_cast(s AS INT) ; try_cast(s AS TINYINT) ; try_cast(s AS BIGINT) ; try_cast(s AS DOUBLE) ; try_cast(s AS FLOAT) ; try_cast(s AS DECIMAL(6, 2)) ; try_cast(s AS DECIMAL) ; try_cast(s AS DECIMAL(38, 6))
-- rows (s): '12' ; '12.7' ; '' ; '300' ; NULL
CAST(s AS INT) ; s::tinyint ; double(s) ; CAST(s AS DECIMAL(4, 2)) ; s + 1 ; s * 1.5 ; s = 12 ; s > 12.5 ; -s ; s IN (12, 13) ; coalesce(s, 0) ; bigint(s) ; smallint(s) ; tinyint(s) ; float(s) ; decimal(s) ; int(s) ; binary(s) ; s / 2
-- rows (s): 'true' ; ' T ' ; 'Yes' ; 'y' ; '1' ; 'FALSE' ; 'n' ; '0' ; 'on' ; '2' ; NULL
try_cast(s AS BOOLEAN) ; boolean(s)
-- rows (s): '2024-03-10' ; '2024-3-1' ; '2024' ; '2024-03' ; ' 2024-03-10 ' ; '2024-03-10 14:05' ; '2024-03-10 14' ; '2024-03-10T14:05:09Z' ; '2024-03-10T23:05:09-05:00' ; '2024-03-10 14:05:09.1234567' ; '2024-03-10 14:05:09 UTC' ; '2024-03-10 14:05:09+0530' ; '2024-07-10 14:05:09 Europe/Paris' ; '2024-03-10 24:00:00' ; '2024-02-30' ; '2024/03/10' ; '20240310' ; '10-03-2024' ; '2024-03-10 nonsense' ; '2024-03-10T' ; 'infinity' ; 'epoch' ; '0001-01-02' ; '1500-03-01 01:02:03' ; '' ; NULL
try_cast(s AS DATE) ; string(try_cast(s AS TIMESTAMP)) ; try_cast(s AS TIMESTAMP_NTZ) ; try_to_date(s) ; string(try_to_timestamp(s))
-- rows (s): '2024-03-10' ; '2024-02-30' ; '2024-03-10T23:05:09-05:00' ; NULL
date(s) ; timestamp(s) ; to_date(s) ; to_timestamp(s) ; to_timestamp_ntz(s) ; to_timestamp_ltz(s) ; s > DATE'2024-03-10' ; s < TIMESTAMP'2024-03-11 00:00:00' ; day(s) ; hour(s)
-- rows (x): 0D ; 1.5D ; -2.5D ; 1.005D ; 1e7D ; 9999999.5D ; 1e-3D ; 1.5e-4D ; 123456789.125D ; 3e9D ; 1e30D ; double('NaN') ; double('-inf') ; 0.1D + 0.2D ; NULL
string(x) ; string(float(nullif(x, 123456789.125D))) ; try_cast(x AS INT) ; CAST(x AS INT) ; try_cast(x AS DECIMAL(12, 2)) ; boolean(x) ; 'v' || x ; double(float(x)) ; try_cast(float(x) AS DECIMAL(20, 9))
-- rows (d): 0.50 ; -0.05 ; 12.75 ; -12.75 ; 999.99 ; 0.00 ; NULL
string(d) ; int(d) ; CAST(d AS DECIMAL(3, 1)) ; try_cast(d AS DECIMAL(3, 1)) ; string(try_cast(d AS DECIMAL(2, 2))) ; double(d) ; float(d) ; boolean(d) ; timestamp(d) ; tinyint(d) ; string(CAST(d / 100000 AS DECIMAL(20, 10))) ; double(CAST(d AS DECIMAL(38, 18)) + 0.123456789012345678)
-- rows (ts): TIMESTAMP'2024-03-10 14:05:09.12' ; TIMESTAMP'1969-12-31 23:59:59.5' ; TIMESTAMP'2000-01-01 00:00:00' ; NULL
string(ts) ; bigint(ts) ; double(ts) ; date(ts) ; CAST(ts AS DECIMAL(20, 3)) ; CAST(ts AS TIMESTAMP_NTZ) ; timestamp(bigint(ts)) ; timestamp(double(ts)) ; concat_ws('|', n, ts, date(ts), n > 1) ; int(n > 1)
-- rows (a, m, st): array(1.5, -2.5), map('a', 1.5), named_struct('x', 1, 'y', 'b') ; array(NULL), map('a', NULL, 'b', 2.5), named_struct('x', NULL, 'y', NULL) ; array(), map(), NULL ; NULL, NULL, NULL
CAST(a AS ARRAY<INT>) ; string(a) ; string(m) ; string(st) ; CAST(m AS MAP<STRING, STRING>) ; CAST(st AS STRUCT<p: STRING, q: STRING>) ; CAST(array(a, a) AS ARRAY<ARRAY<STRING>>) ; string(array(st))
SELECT 1, -1, 2147483648, -2147483648, 9223372036854775808, 1.50, .5, 0.001, 1e2 a, 1L b, 1S c, 1Y d, 1.5F e, 1.5D f, 1.5BD g, 10BD h, 'a' 'b' i, r'\d', 'it\'s', "q", 'a\tb\u0041', x'0aff' j, true, DATE'2024-01-02' k
SELECT typeof(1 + 1L) a, typeof(1Y + 1Y) b, typeof(1 + 1F) c, typeof(1F * 1F) d, typeof(1.5 + 1D) e, typeof(coalesce(1, 1.5)) f, typeof(array(1, 2L)) g, typeof(1 / 1) h, typeof(if(true, DATE'2024-01-01', now())) i, typeof(NULL) j
