-- Records are hashes. This file and the four that follow it make one script,
-- which repeats package store's Table.Exchange step for step, under the same
-- names. The reasons for the arithmetic are given there.
--
-- It must also run on miniredis, whose Lua miscompiles some multiple assignments
-- to locals, and has no struct or cmsgpack.

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local format, call = string.format, redis.call

local MILLISECOND, SECOND = 1000, 1000000
local LEASE, MEMORY = 10 * SECOND, 900 * SECOND
local NEVER = 1.7976931348623157e308

local x = cjson.decode(ARGV[1])
local now

-- load reads the named fields of a hash, the first `texts` of them as text and
-- the rest as numbers. Adding zero reads exponents that tonumber may not.
local function load(key, fields, texts)
  local values = call('HMGET', key, unpack(fields))
  local record = {stored = values}
  for i = 1, #fields do
    if i > texts and values[i] then values[i] = values[i] + 0 end
    record[fields[i]] = values[i] or (i > texts and 0 or '')
  end
  return record
end

-- exact keeps all of a number's digits in a reply, which would truncate it.
local function exact(n)
  if n % 1 == 0 and n < 9e15 and n > -9e15 then return n end
  return format('%.17g', n)
end

-- save writes the fields that have changed since load.
local function save(key, fields, record)
  local args, n = {}, 0
  for i = 1, #fields do
    local value = record[fields[i]]
    if value ~= record.stored[i] then
      args[n + 1], args[n + 2] = fields[i], value
      n = n + 2
    end
  end
  if n > 0 then call('HSET', key, unpack(args)) end
end

local function lifetime(expires)
  return ceil(min(max(expires - now, MEMORY), 9e15) / MILLISECOND)
end

-- expire spells the number out: some servers would pass 1e8 on as "1e+8".
local function expire(key, at)
  call('PEXPIRE', key, format('%d', lifetime(at)))
end

local function decodeList(text)
  if text == '' then return {} end
  return cjson.decode(text)
end

-- encodeList stands in for cjson.encode, which keeps only 14 digits.
local function encodeList(list, encode)
  if #list == 0 then return '' end
  local items = {}
  for i, item in ipairs(list) do
    items[i] = encode(item)
  end
  return '[' .. table.concat(items, ',') .. ']'
end
