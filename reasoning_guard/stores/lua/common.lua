-- `redis.py` joins its constants and these files into one script.
-- KEYS[1] holds the data's format. ARGV is the name of an operation, then its arguments.
-- All other keys share the hash tag of KEYS[1], so a cluster keeps them on the node that runs the script.

local stored_format = redis.call('GET', KEYS[1])
if stored_format and (tonumber(stored_format) or math.huge) > FORMAT then
  return {'format', stored_format}
end

local prefix, clock, operations = string.sub(KEYS[1], 1, -#'format' - 1), redis.call('TIME'), {}
local now = clock[1] + clock[2] / 1e6

local function call(command, key, ...)
  return redis.call(command, prefix .. key, ...)
end

-- By default, Lua writes a large number with an exponent and loses digits.
local function format_integer(number)
  return string.format('%.0f', number)
end

local function parse_numbers(text)
  local numbers = {}
  for number in string.gmatch(text, '%S+') do numbers[#numbers + 1] = tonumber(number) end
  return numbers
end

local function split_account_id(account_id)
  return string.match(account_id, '^([^\31]*)\31(.*)$')
end
