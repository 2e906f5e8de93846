-- Edits a hash. Its own fields start with '#', so that they are lost only together with it.
-- ARGV: known version, a fresh stamp, then three for each edit: 'set' or 'remove', field, value.
-- A version is the number of calls that have edited, a slash, and the stamp of the last.
-- Reading a large hash whole holds up the server. So a ring of '#edit:N' fields names what each
-- recent call changed, as lines: its stamp, the stamp before, and the fields.
local RING, MAX_LOGGED = 64, 500
local key, fresh, known_last, known = KEYS[1], ARGV[2], ARGV[1]:match('(%d+)/(.*)')
if redis.call('HSETNX', key, '#origin', fresh) == 1 then redis.call('HSET', key, '#stamp', '-' .. fresh) end
local origin, stamp, last = unpack(redis.call('HMGET', key, '#origin', '#stamp', '#last'))
last = tonumber(last) or 0
-- The server has gone back to an older copy, so what it lacks was not removed by anyone.
if last < (tonumber(known_last) or 0) then
  origin = fresh
  redis.call('HSET', key, '#origin', origin)
end

if #ARGV > 2 then
  local lines = { fresh, stamp }
  for i = 3, #ARGV, 3 do
    lines[#lines + 1] = ARGV[i + 1]
    if ARGV[i] == 'set' then
      redis.call('HSET', key, ARGV[i + 1], ARGV[i + 2])
    elseif redis.call('HGET', key, ARGV[i + 1]) == ARGV[i + 2] then
      redis.call('HDEL', key, ARGV[i + 1])
    end
  end
  stamp, last = fresh, last + 1
  local logged = #lines - 2 <= MAX_LOGGED and table.concat(lines, '\n') or ''
  redis.call('HSET', key, '#stamp', stamp, '#last', last, '#edit:' .. last % RING, logged)
end

-- The stamps lead back to the known one, unless an edit is too old, too large, or by version 0.1.
local version, changes, reached = last .. '/' .. stamp, {}, stamp
for age = 0, RING do
  if reached == known then return { origin, version, 0, changes } end
  local line = (redis.call('HGET', key, '#edit:' .. (last - age) % RING) or ''):gmatch('[^\n]+')
  if line() ~= reached then break end
  reached = line()
  for field in line do
    changes[#changes + 1] = field
    changes[#changes + 1] = redis.call('HGET', key, field) or ''
  end
end
return { origin, version, 1, redis.call('HGETALL', key) }
