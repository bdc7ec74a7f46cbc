-- One exchange. KEYS are the key's record, its replicas, the partition and the
-- counters. ARGV are the request, the channel for news, and the key's tag.
-- Nothing is written until everything is worked out, since a script that fails
-- keeps its earlier writes.

local PRESENCE = 60 * SECOND -- how long a silent replica stays listed
local NO_PLAN = {Seq = 0, Free = 0, Ceiling = 0, Interval = 0, Resume = 0, Drip = 0, Gap = 0}
local KEY_FIELDS = {'note', 'gen', 'epoch', 'seq', 'clock', 'wall', 'swept'}
local PARTITION_FIELDS = {'note', 'gen', 'epoch', 'hold', 'seq', 'wasted'}

local keyChanged, partitionChanged, freed = false, false, false

-- counterFields starts with two texts. The last five fields say how the
-- counter was last used, mostly for operators.
local function counterFields(kind)
  if kind <= TOKEN then
    return {'tickets', 'state', 'at', 'born', 'restored', 'debt', 'credit', 'rate', 'burst',
      'kind', 'count', 'period', 'level', 'seen'}
  elseif kind == STATED then
    return {'tickets', 'state', 'at', 'born', 'used', 'cost', 'epoch', 'kind', 'count', 'period', 'level', 'seen'}
  end
  return {'tickets', 'state', 'at', 'born', 'restored', 'restoredprev', 'used', 'prev', 'ends',
    'kind', 'count', 'period', 'level', 'seen'}
end

-- tick reads Redis's clock. After that steps back, the key's own runs on half
-- a percent slow until it is caught up, so that calls neither stop nor bunch.
local function tick(key)
  local time = call('TIME')
  local wall = time[1] * SECOND + time[2]
  local elapsed = max(wall - key.wall, 0)
  key.wall, key.clock = wall, max(wall, key.clock + elapsed - ceil(elapsed / 200))
  return key.clock
end

local function mergeNote(record, note)
  local newer = note.Gen > record.gen
  if newer then record.gen, record.note = note.Gen, note.Data end
  return newer, note.Gen == record.gen and note.Data == record.note
end

local function loadCounter(key, c)
  c.fields, c.interval = counterFields(c.Kind), c.Count > 0 and c.Period / c.Count or 0
  local s = load(key, c.fields, 2)
  s.line = decodeList(s.tickets)
  if c.Kind == LOG then
    s.entries = decodeList(s.state)
  elseif c.Kind == CONCURRENT then
    s.holders = decodeList(s.state)
  elseif c.Kind == STATED then
    s.terms = s.state == '' and NO_PLAN or cjson.decode(s.state)
  end
  return s
end

local function saveCounter(key, s, c)
  s.tickets = encodeList(s.line, encodeTicket)
  if c.Kind == LOG then
    s.state = #s.entries > 0 and cjson.encode(s.entries) or ''
  elseif c.Kind == CONCURRENT then
    s.state = encodeList(s.holders, encodeLease)
  end
  s.kind, s.count, s.period, s.seen = c.Kind, c.Count, c.Period, now
  if s.born == 0 then s.born = now end
  local expires = idleAt(s, c)
  for _, k in ipairs(s.line) do
    expires = max(expires, k.back + GRACE)
  end
  save(key, c.fields, s)
  expire(key, expires)
  return expires
end

-- restore charges what the replica drew during an outage. If the record is not
-- the one that the replica knew, it also puts back what that one held, less
-- what other replicas have put back already.
local function restore(s, c)
  local used, prev = c.Owed or 0, c.OwedPrev or 0
  if c.Born and c.Born ~= s.born then
    local lost = max((c.Known or 0) - s.restored, 0)
    used, s.restored = used + lost, s.restored + lost
    if c.Kind == SLIDING then
      lost = max((c.KnownPrev or 0) - s.restoredprev, 0)
      prev, s.restoredprev = prev + lost, s.restoredprev + lost
    end
  end
  if used + prev > 0 then take(s, c, max(now, s.at), used, false) end
  if prev > 0 then s.prev = s.prev + prev end
end

local function mergePlan(s, c, p, void)
  if s.epoch < x.Epoch then s.epoch, s.state, s.terms = x.Epoch, '', NO_PLAN end
  local new, old = c.Plan and cjson.decode(c.Plan) or NO_PLAN, s.terms
  if not void and (new.Seq > old.Seq or new.Seq == old.Seq and new.Ceiling < old.Ceiling) then
    if s.used == 0 and c.Used == 0 then s.used = (p.seq - new.Seq) * c.Cost end
    s.state, s.terms = c.Plan or '', new
  end
  s.used = max(s.used, c.Used)
end

local function merge(s, c, p, void)
  local eased = false
  if c.Kind == CONCURRENT then
    local held = s.used
    relet(s, c.Held)
    eased = s.used < held
  elseif c.Kind == STATED then
    mergePlan(s, c, p, void)
  else
    if c.Kind == TOKEN then rebase(s, c) end
    restore(s, c)
    for _, a in ipairs(c.Adjust or {}) do
      adjust(s, c, a)
      eased = eased or a.Units < 0
    end
  end
  if x.Leave and withdraw(s) < now and buildsUp(c) then eased = true end
  freed = freed or eased and awaited(s)
end

local function report(s, c)
  if c.Kind == CONCURRENT then
    relet(s, c.Held + c.Cost * result.granted)
    freed = freed or (result.granted > 0 or x.Leave) and s.used < c.Count and awaited(s)
  end
  s.level = level(s, c, now)
end

-- attend lists this replica, and returns how many are listed.
local function attend(key)
  call('HSET', KEYS[2], x.Replica, format('%.0f %d', now, x.Waiting))
  if now - key.swept > PRESENCE / 6 then
    key.swept = now
    local listed = call('HGETALL', KEYS[2])
    for i = 1, #listed, 2 do
      if now - string.match(listed[i + 1], '%d+') > PRESENCE then call('HDEL', KEYS[2], listed[i]) end
    end
  end
  expire(KEYS[2], now)
  return call('HLEN', KEYS[2])
end

local key, p = load(KEYS[1], KEY_FIELDS, 1), load(KEYS[3], PARTITION_FIELDS, 1)
local fresh = key.clock == 0
now = tick(key)
result.due, result.back = now, now

local void = x.Epoch < key.epoch
key.epoch = max(key.epoch, x.Epoch)
x.Epoch = key.epoch
local keyCurrent, partitionCurrent
keyChanged, keyCurrent = mergeNote(key, x.KeyNote)
partitionChanged, partitionCurrent = mergeNote(p, x.Note)
if p.epoch < key.epoch then p.epoch, p.hold = key.epoch, 0 end
if x.Hold > 0 and not void and now + ceil(x.Hold) > p.hold then
  p.hold, partitionChanged = now + ceil(x.Hold), true
end
p.seq = max(p.seq, x.Seq)
p.wasted = max(p.wasted, x.Wasted) + x.Waste

for i, c in ipairs(counters) do
  tallies[i] = loadCounter(KEYS[3 + i], c)
  merge(tallies[i], c, p, void)
end

if void or not keyCurrent or not partitionCurrent or now > (x.Until or now) then
  result.bound = STALE
elseif p.hold > now + x.Lead then
  result.bound, result.due, result.back = HELD, p.hold, p.hold
elseif x.Want > 0 then
  draw()
  p.seq, key.seq = p.seq + result.granted, key.seq + result.granted
end

for i, s in ipairs(tallies) do
  report(s, counters[i])
end

local replicas = attend(key)
local expires, reports = max(now, p.hold) + MEMORY, {}
save(KEYS[3], PARTITION_FIELDS, p)
expire(KEYS[3], expires)
for i, s in ipairs(tallies) do
  local c = counters[i]
  expires = max(expires, saveCounter(KEYS[3 + i], s, c))
  reports[i] = {exact(s.level), s.born, exact(s.used or 0), exact(s.prev or 0), exact(s.ends or 0),
    c.Kind == STATED and s.state or ''}
end
-- The key's record outlives the others, and keeps an operator's longer life.
save(KEYS[1], KEY_FIELDS, key)
if call('PTTL', KEYS[1]) < lifetime(expires) then expire(KEYS[1], expires) end

local news = (keyChanged and 1 or 0) + (partitionChanged and 2 or 0) + (freed and 4 or 0)
if news > 0 or fresh then
  -- A fresh record may replace a lost one, which others can then put back.
  local notice = {Key = ARGV[3], Partition = x.Partition, Replica = x.Replica, News = fresh and 3 or news}
  -- A notice is only a hint, so a user who may not publish still gets slots.
  redis.pcall('PUBLISH', ARGV[2], cjson.encode(notice))
end

return {
  now, result.bound - 1, exact(result.due), exact(result.back), result.passed and 1 or 0, news,
  key.epoch, key.gen, key.note, p.gen, p.note, exact(max(p.hold - now, 0)), exact(p.seq), exact(p.wasted),
  key.seq, replicas, runs, reports,
}
