-- Charges one request to all the fleet's rules that it meets, or to none.
--
-- KEYS[1] holds the fleet's salt, and ARGV[1] is one to start it with. ARGV[2] is the claims, as
-- JSON. Times are microseconds on this server's clock. Lua's numbers are exact below 2^53, which
-- every value here is; products are not, and go through `scale`.

---@class Claim
---@field prefix string What the names of the rule's sets start with.
---@field key string
---@field algorithm string
---@field amount integer Tokens in each `period`.
---@field period integer
---@field starts integer[]? For a quota, when the periods around the present begin.
---@field burst integer
---@field cost integer
---@field want integer The most to take: the cost, or a batch.
---@field patience integer How long the request may be held back.
---@field muted boolean It is charged if it has room, and refuses nothing.

---@class State
---@field at integer When it was last brought up to date.
---@field expires integer From when it owes nothing.
---@field owed integer Tokens: a bucket's debt rounded up, or the count of the present window.
---@field part integer What a bucket has earned towards its next token, in `period`ths.
---@field amount integer The rate that a bucket has been earning at.
---@field period integer
---@field ends integer When the present window closes.
---@field before integer The count of the window before it.
---@field log integer[] When each remembered request is forgotten, in order.

---@class Algorithm
---@field advance fun(state: State, claim: Claim, now: integer)
---@field balance fun(state: State, claim: Claim): integer
---@field wait fun(state: State, claim: Claim): integer The time until the cost fits.
---@field pay fun(state: State, claim: Claim, tokens: integer)
---@field rest fun(state: State, claim: Claim): integer The time until nothing is owed.

-- A rule's keys are spread over this many hashes, each with room for WAYS of them.
local SETS, WAYS = 8192, 32
-- The field that a full set's other keys share.
local CELL = "*"
local EXACT = 2 ^ 53

---@param a number
---@param b number
---@return integer quotient, integer remainder
local function divide(a, b)
  local remainder = math.fmod(a, b)
  return math.floor((a - remainder) / b), math.floor(remainder)
end

--- a * b / c, by long multiplication where the product would be rounded.
---@param a integer
---@param b integer
---@param c integer
---@return integer quotient, integer remainder
local function scale(a, b, c)
  if a * b < EXACT then
    return divide(a * b, c)
  end
  local quotient, remainder = 0, 0
  local whole, part = divide(b, c)
  while a > 0 do
    local bit
    a, bit = divide(a, 2)
    local carry
    carry, remainder = divide(remainder + bit * part, c)
    quotient = quotient + bit * whole + carry
    carry, part = divide(2 * part, c)
    whole = 2 * whole + carry
  end
  return quotient, remainder
end

-- Buckets

--- The time that has passed earns at the rate that was in force, so a new rate mints nothing.
---@param state State
---@param claim Claim
---@param now integer
local function refill(state, claim, now)
  if state.owed > 0 then
    local earned, part = scale(now - state.at, state.amount, state.period)
    local carry
    carry, state.part = divide(state.part + part, state.period)
    state.owed = math.max(state.owed - earned - carry, 0)
  end
  if state.owed == 0 or state.period ~= claim.period then
    state.part = 0
  end
  state.amount, state.period = claim.amount, claim.period
end

---@param state State
---@param most integer
---@return integer
local function time_to_owe(state, most)
  if state.owed <= most then
    return 0
  end
  local time, remainder = scale(state.owed - most, state.period, state.amount)
  return time + math.ceil((remainder - state.part) / state.amount)
end

---@param state State
---@param _ Claim
---@param tokens integer
local function owe(state, _, tokens)
  state.owed = state.owed + tokens
end

---@param state State
---@return integer
local function time_to_fill(state)
  return time_to_owe(state, 0)
end

---@param state State
---@param claim Claim
---@return integer
local function unspent(state, claim)
  return claim.burst - state.owed
end

-- Windows

---@param claim Claim
---@param now integer
---@return integer
local function window_end(claim, now)
  if not claim.starts then
    return (divide(now, claim.period) + 1) * claim.period
  end
  for _, start in ipairs(claim.starts) do
    if start > now then
      return start
    end
  end
  error("the clocks of this server and of limiter's host are days apart")
end

---@param state State
---@param claim Claim
---@param now integer
local function turn(state, claim, now)
  local ends = state.ends or 0
  if now >= ends then
    state.before, state.owed = now < ends + claim.period and state.owed or 0, 0
  end
  state.ends = window_end(claim, now)
  state.owed, state.before = math.min(state.owed, claim.burst), math.min(state.before, claim.burst)
end

--- How far into a window the `count` of the one before it has faded to `most`.
---@param count integer
---@param most integer
---@param claim Claim
---@return integer
local function time_to_fade(count, most, claim)
  if count <= most then
    return 0
  end
  local time, remainder = scale(count - most, claim.period, count)
  return time + math.min(remainder, 1)
end

---@type table<string, Algorithm>
local ALGORITHMS = {
  ["token-bucket"] = {
    advance = function(state, claim, now)
      refill(state, claim, now)
      if state.owed > claim.burst then
        state.owed, state.part = claim.burst, 0
      end
    end,
    balance = unspent,
    wait = function(state, claim)
      return time_to_owe(state, claim.burst - claim.cost)
    end,
    pay = owe,
    rest = time_to_fill,
  },
  ["leaky-bucket"] = {
    advance = refill,
    balance = function(state, claim)
      return state.owed == 0 and claim.burst or 0
    end,
    wait = time_to_fill,
    pay = owe,
    rest = time_to_fill,
  },
  ["fixed-window"] = {
    advance = turn,
    balance = unspent,
    wait = function(state, claim)
      return unspent(state, claim) >= claim.cost and 0 or state.ends - state.at
    end,
    pay = owe,
    rest = function(state)
      return state.owed > 0 and state.ends - state.at or 0
    end,
  },
  ["sliding-window"] = {
    advance = turn,
    balance = function(state, claim)
      local faded = scale(state.before, state.at - (state.ends - claim.period), claim.period)
      return math.max(unspent(state, claim) - (state.before - faded), 0)
    end,
    wait = function(state, claim)
      local left, spare = state.ends - state.at, unspent(state, claim) - claim.cost
      if spare < 0 then
        return left + time_to_fade(state.owed, claim.burst - claim.cost, claim)
      end
      return math.max(time_to_fade(state.before, spare, claim) - (claim.period - left), 0)
    end,
    pay = owe,
    rest = function(state, claim)
      local left = state.ends - state.at
      return state.owed > 0 and left + claim.period or state.before > 0 and left or 0
    end,
  },
  ["sliding-log"] = {
    advance = function(state, _, now)
      state.log = state.log or {}
      while state.log[1] and state.log[1] <= now do
        table.remove(state.log, 1)
      end
    end,
    balance = function(state, claim)
      return math.max(divide(claim.burst, claim.cost) - #state.log, 0) * claim.cost
    end,
    wait = function(state, claim)
      local excess = #state.log - divide(claim.burst, claim.cost)
      return excess < 0 and 0 or state.log[excess + 1] - state.at
    end,
    pay = function(state, claim)
      table.insert(state.log, math.max(state.at + claim.period, state.log[#state.log] or 0))
    end,
    rest = function(state)
      return (state.log[#state.log] or state.at) - state.at
    end,
  },
}

-- Storage

--- A key without an entry is judged by its set's cell, and a new entry starts as a copy of it.
---@param set string
---@param key string
---@return State state, boolean is_own
local function fetch(set, key)
  local own, cell = unpack(redis.call("HMGET", set, key, CELL))
  local packed = own or cell
  return packed and cmsgpack.unpack(packed) or { at = 0, owed = 0 }, own and true or false
end

--- Only entries that owe nothing give way, so a full set forgets no debt.
---@param set string
---@param now integer
---@return boolean
local function make_room(set, now)
  if redis.call("HLEN", set) < WAYS then
    return true
  end
  local fields, left = redis.call("HGETALL", set), 0
  for index = 1, #fields, 2 do
    if cmsgpack.unpack(fields[index + 1]).expires <= now then
      redis.call("HDEL", set, fields[index])
    else
      left = left + 1
    end
  end
  return left < WAYS
end

---@param set string
---@param field string
---@param state State
---@param now integer
local function store(set, field, state, now)
  redis.call("HSET", set, field, cmsgpack.pack(state))
  local milliseconds = divide(state.expires - now, 1000) + 1000
  if redis.call("PTTL", set) < milliseconds then
    redis.call("PEXPIRE", set, milliseconds)
  end
end

-- The request

---@type Claim[]
local claims = cjson.decode(ARGV[2])
local salt = redis.call("GET", KEYS[1])
-- A call without claims asks whether this server takes writes.
if not salt or #claims == 0 then
  salt = salt or ARGV[1]
  redis.call("SET", KEYS[1], salt)
end
local time = redis.call("TIME")
---@type integer
local now = math.floor(time[1] * 1000000 + time[2])

---@type { set: string, state: State, is_own: boolean, wait: integer }[]
local found = {}
local passes = true
for index, claim in ipairs(claims) do
  local _, number = divide(tonumber(redis.sha1hex(salt .. claim.key):sub(1, 8), 16), SETS)
  local set, algorithm = claim.prefix .. number, ALGORITHMS[claim.algorithm]
  local state, is_own = fetch(set, claim.key)
  -- A clock that has gone back stands still.
  local at = math.max(now, state.at)
  algorithm.advance(state, claim, at)
  state.at = at
  local wait = algorithm.wait(state, claim)
  passes = passes and (wait <= claim.patience or claim.muted)
  found[index] = { set = set, state = state, is_own = is_own, wait = wait }
end

--- For each claim: its wait, the tokens taken, the balance, and the time until nothing is owed.
---@type integer[][]
local grants = {}
for index, claim in ipairs(claims) do
  local it, algorithm, tokens = found[index], ALGORITHMS[claim.algorithm], 0
  if passes and it.wait <= claim.patience then
    tokens = math.max(math.min(claim.want, algorithm.balance(it.state, claim)), claim.cost)
    algorithm.pay(it.state, claim, tokens)
    it.state.expires = it.state.at + algorithm.rest(it.state, claim)
    store(it.set, (it.is_own or make_room(it.set, now)) and claim.key or CELL, it.state, now)
  end
  grants[index] = {
    it.wait,
    tokens,
    algorithm.balance(it.state, claim),
    algorithm.rest(it.state, claim),
  }
end
return grants
