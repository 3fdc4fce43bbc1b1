-- A namespace is a hash of values and a sorted set of their versions. `base.py` documents the operations.

local idle_version = (now - IDLE_SECONDS) * 1e6

local function get_versions_key(namespace)
  return namespace == 'lengths' and 'stamps' or namespace .. ':stamps'
end

local function delete_keys(namespace, keys)
  for _, key in ipairs(keys) do
    call('HDEL', namespace, key)
    call('ZREM', get_versions_key(namespace), key)
  end
end

local function delete_idle_keys(namespace)
  delete_keys(namespace, call('ZRANGEBYSCORE', get_versions_key(namespace), '-inf', format_integer(idle_version)))
end

-- `items` alternates keys and values. Returns the last new version.
local function write_values(namespace, items)
  local versions = get_versions_key(namespace)
  local version = math.max(math.floor(now * 1e6), tonumber(call('ZRANGE', versions, -1, -1, 'WITHSCORES')[2] or 0))
  for i = 1, #items, 2 do
    version = version + 1
    call('HSET', namespace, items[i], items[i + 1])
    call('ZADD', versions, format_integer(version), items[i])
  end
  if not stored_format then call('SET', 'format', FORMAT) end
  delete_keys(namespace, call('ZRANGE', versions, 0, -MAX_HISTORIES - 1))
  call('EXPIRE', namespace, IDLE_SECONDS)
  call('EXPIRE', versions, IDLE_SECONDS)
  return version
end

function operations.sync_page(namespace, cursor, worker_id, sequence, ...)
  if sequence and tonumber(sequence) > tonumber(call('GET', 'sent:' .. worker_id) or 0) then
    call('SET', 'sent:' .. worker_id, sequence, 'EX', 600)
    delete_idle_keys(namespace)
    local items = {...}
    for i = 1, #items, 2 do
      items[i + 1] = string.sub((call('HGET', namespace, items[i]) or '') .. items[i + 1], -4 * WINDOW)
    end
    write_values(namespace, items)
  end
  local start, page = '(' .. format_integer(math.max(tonumber(cursor), idle_version)), {}
  local changed = call('ZRANGEBYSCORE', get_versions_key(namespace), start, '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE_SIZE)
  for i = 1, #changed, 2 do
    page[#page + 1] = {changed[i], call('HGET', namespace, changed[i]) or '', tonumber(changed[i + 1])}
  end
  return page
end

-- A repeated `request_id` gets the version that the first request wrote.
function operations.replace_document(key, value, expected_version, request_id)
  local written_version = call('GET', 'sent:' .. request_id)
  if written_version then return tonumber(written_version) end
  delete_idle_keys('documents')
  local version = call('ZSCORE', get_versions_key('documents'), key)
  if version and tonumber(version) ~= tonumber(expected_version) then return 0 end
  version = write_values('documents', {key, value})
  call('SET', 'sent:' .. request_id, format_integer(version), 'EX', 60)
  return version
end
