std = "lua51"
read_globals = { "KEYS", "ARGV", "redis", "cjson", "cmsgpack" }
max_line_length = 100
