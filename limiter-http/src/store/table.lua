-- Edits a hash. Its own two fields start with '#', so that they are lost only together with it.
-- ARGV: known stamp, a fresh stamp, then three for each edit: 'set' or 'remove', field, value.
local key = KEYS[1]
if redis.call('HSETNX', key, '#origin', ARGV[2]) == 1 or #ARGV > 2 then
  redis.call('HSET', key, '#stamp', ARGV[2])
end
for i = 3, #ARGV, 3 do
  if ARGV[i] == 'set' then
    redis.call('HSET', key, ARGV[i + 1], ARGV[i + 2])
  elseif redis.call('HGET', key, ARGV[i + 1]) == ARGV[i + 2] then
    redis.call('HDEL', key, ARGV[i + 1])
  end
end
local own = redis.call('HMGET', key, '#origin', '#stamp')
return { own[1], own[2], own[2] == ARGV[1] and {} or redis.call('HGETALL', key) }
