-- The arithmetic of each kind of counter: s is its state, c its parameters.

local LEAKY, TOKEN, FIXED, LOG, SLIDING, CONCURRENT, STATED = 1, 2, 3, 4, 5, 6, 7
local LOG_SLICES = 256

-- A log's entries stay text until they are needed, as most never are.
local function entry(s, i)
  local at, units = string.match(s.entries[i], '(%S+) (%S+)')
  return at + 0, units + 0
end

local function setEntry(s, i, at, units)
  s.entries[i] = format('%.17g %.17g', at, units)
end

local function slice(c, t)
  return floor(t / (c.Period / LOG_SLICES))
end

local function trim(s, c, t)
  while #s.entries > 0 do
    local at, units = entry(s, 1)
    if at + ceil(c.Period) > t then return end
    s.used = s.used - units
    table.remove(s.entries, 1)
  end
end

local function window(s, c, t)
  if t < s.ends then return s.prev, s.used, s.ends end
  local ends = c.Edge
  if ends <= t then
    ends = ends + (floor((t - ends) / c.Period) + 1) * c.Period
  end
  return t < s.ends + c.Period and s.used or 0, 0, ends
end

local function buildsUp(c)
  return c.Kind == TOKEN or c.Kind == LOG or c.Kind == SLIDING
end

local function saving(c)
  return buildsUp(c) and 2 * (c.Cost * c.interval) or 0
end

local function spacing(s, c)
  if c.Kind <= TOKEN or c.Kind == SLIDING then return c.Cost * c.interval end
  if c.Kind ~= STATED then return 0 end
  if s.used + c.Cost > s.terms.Ceiling then return s.terms.Gap end
  return s.terms.Interval * c.Cost
end

local function gap(s, c)
  if s.debt > 0 and c.interval < s.rate then return s.debt / s.rate * c.interval end
  return s.debt
end

local function earliestSliding(s, c, t)
  local prev, used, ends = window(s, c, t)
  if used + c.Cost > c.Count then
    prev, t = used, ends
    used, ends = 0, ends + c.Period
  end
  local room = max(c.Count - used - c.Cost, 0) + 1
  if prev < room then return t end
  return max(t, floor(ends - c.Period * (room / prev)) + 1)
end

local function earliestStated(s, c)
  local p, need = s.terms, s.used + max(c.Cost, 1)
  if p.Seq == 0 or need <= p.Free then return 0 end
  local probe = ceil(max(p.Resume + p.Drip * max(need - p.Ceiling - 1, 0), s.at + p.Gap))
  if need > p.Ceiling then return probe end
  if c.Unspaced then return 0 end
  return min(s.at + floor(p.Interval * s.cost), probe)
end

local function earliest(s, c, t)
  local kind = c.Kind
  if s.at > t then t = s.at end
  if kind == LEAKY then
    return max(t, s.at + floor(max(gap(s, c), c.MinGap)))
  elseif kind == TOKEN then
    return max(t, s.at + floor(s.debt - (c.Burst - c.Cost) * c.interval))
  elseif kind == FIXED then
    if t < s.ends and s.used + c.Cost > c.Count then return s.ends end
  elseif kind == LOG then
    local over, i = s.used + c.Cost - c.Count, 1
    while over > 0 and i <= #s.entries do
      local at, units = entry(s, i)
      over = over - units
      t = max(t, at + ceil(c.Period))
      i = i + 1
    end
  elseif kind == SLIDING then
    return earliestSliding(s, c, t)
  elseif kind == CONCURRENT then
    if s.used + c.Cost > c.Count then return NEVER end
  else
    return max(t, earliestStated(s, c))
  end
  return t
end

local function take(s, c, t, units, waited)
  local kind = c.Kind
  if kind == LEAKY then
    s.debt = gap(s, c) - (t - s.at)
    s.rate = c.interval
    if s.debt < -c.Late then
      s.debt = waited and s.at > 0 and -c.Late or 0
    end
    local prepaid = min(s.credit, units)
    s.credit = s.credit - prepaid
    s.debt = s.debt + (units - prepaid) * c.interval
  elseif kind == TOKEN then
    s.debt = max(s.debt - (t - s.at), 0) + units * c.interval
  else
    if kind == FIXED or kind == SLIDING then
      s.prev, s.used, s.ends = window(s, c, t)
    elseif kind == LOG then
      trim(s, c, t)
      local n, before = #s.entries + 1, 0
      if n > 1 then
        local at, last = entry(s, n - 1)
        if slice(c, at) == slice(c, t) then n, before = n - 1, last end
      end
      setEntry(s, n, t, before + units)
    elseif kind == STATED then
      s.cost = c.Cost
    end
    s.used = s.used + units
  end
  s.at = t
end

local function rebase(s, c)
  local owed = s.debt - max(now - s.at, 0)
  if s.rate > 0 and s.rate ~= c.interval and owed > 0 then
    s.debt = s.debt + min(owed / s.rate, s.burst, c.Burst) * (c.interval - s.rate)
  end
  s.rate, s.burst = c.interval, c.Burst
end

local function adjust(s, c, a)
  local kind = c.Kind
  if a.Units >= 0 then
    take(s, c, max(now, s.at), a.Units, false)
  elseif kind <= TOKEN then
    local owed, back = max(s.debt - max(now - s.at, 0), 0), -a.Units * c.interval
    if kind == TOKEN and a.Unused then back = max(back - max(s.at - a.At, 0), 0) end
    s.debt = s.debt - min(back, owed)
    if kind == LEAKY and back > owed then
      s.credit = min(s.credit + (back - owed) / c.interval, c.Count)
    end
  elseif kind == LOG then
    for i = #s.entries, 1, -1 do
      local at, units = entry(s, i)
      if slice(c, at) == slice(c, a.At) then
        local back = min(-a.Units, units)
        setEntry(s, i, at, units - back)
        s.used = s.used - back
        return
      end
    end
  elseif a.At >= s.ends - c.Period then
    s.used = max(s.used + a.Units, 0)
  elseif a.At >= s.ends - 2 * c.Period then
    s.prev = max(s.prev + a.Units, 0)
  end
end

local function level(s, c, t)
  local kind = c.Kind
  if kind <= TOKEN then
    return max(s.debt - (t - s.at), 0) / c.interval
  elseif kind == FIXED or kind == SLIDING then
    local prev, used, ends = window(s, c, t)
    if kind == FIXED then return used end
    return used + floor(prev * min((ends - t) / c.Period, 1))
  elseif kind == LOG then
    trim(s, c, t)
  end
  return s.used
end

local function room(s, c)
  local kind, cost, left = c.Kind, max(c.Cost, 1), 0
  if kind == LEAKY then
    if c.MinGap >= 1 then return 0 end
    return ceil((1 - s.debt) / (cost * c.interval))
  elseif kind == STATED then
    if s.terms.Seq == 0 then return NEVER end
    left = (c.Unspaced and s.terms.Ceiling or s.terms.Free) - s.used
  else
    left = (kind == TOKEN and c.Burst or c.Count) - level(s, c, s.at)
  end
  return floor(left / cost)
end

local function idleAt(s, c)
  local kind = c.Kind
  if kind <= TOKEN then return s.at + max(s.debt, 0) + SECOND end
  if kind == FIXED then return s.ends end
  if kind == SLIDING then return s.ends + c.Period end
  if kind == LOG then return s.at + ceil(c.Period) end
  if kind == CONCURRENT then return now + LEASE end
  return max(now, s.terms.Resume) + MEMORY
end

local function relet(s, held)
  local kept = {}
  for _, l in ipairs(s.holders) do
    if l.replica ~= x.Replica and l.expires > now then kept[#kept + 1] = l end
  end
  if held > 0 then
    kept[#kept + 1] = {replica = x.Replica, held = held, expires = now + LEASE}
  end
  s.holders, s.used = kept, 0
  for _, l in ipairs(kept) do
    s.used = s.used + l.held
  end
end

local function encodeLease(l)
  return format('{"replica":%s,"held":%.17g,"expires":%.17g}', cjson.encode(l.replica), l.held, l.expires)
end
