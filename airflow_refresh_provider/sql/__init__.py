"""SQL as text: tokens, names, quoting, sqlglot's trees and translation between dialects."""
