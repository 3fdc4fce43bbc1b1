-- The operations that accept formats 1 and 2.

-- Returns the balances by account id, and each open reservation as {worker id, lease end, account id, amount}.
local function read_format_1()
  local old_balances, records = {}, {}
  for _, member in ipairs(call('ZRANGEBYSCORE', 'budgets', clock[1], '+inf')) do
    local period, name = string.match(member, '^([^:]*):(.*)$')
    local account_id, row = period .. '\31' .. name .. '\31', call('HMGET', 'book:' .. member, 'spent', 'limit')
    local balance = {tonumber(row[1]) or 0, 0, 0, tonumber(row[2]) or 0, 0, 0, 0, UNSET, 0}
    local items = call('HGETALL', 'holds:' .. member)
    for i = 1, #items, 2 do
      local amount, estimate, lease_end = unpack(parse_numbers(items[i + 1]))
      if lease_end / 1e6 > now then
        balance[RESERVED] = balance[RESERVED] + amount
        records[#records + 1] = {items[i], lease_end / 1e6, account_id, amount}
      else
        balance[SPENT] = balance[SPENT] + estimate
      end
    end
    old_balances[account_id] = balance
  end
  return old_balances, records
end

-- Returns the next cursor and a page of one period's balances. It writes nothing.
function operations.read_balances(period, cursor)
  local is_format_2, rows = stored_format == '2', {}
  local pattern = is_format_2 and '*' or 'account:' .. period .. '\31*'
  local page = call('HSCAN', is_format_2 and 'accounts:' .. period or 'ledger', cursor, 'MATCH', pattern, 'COUNT', 1000)
  for i = 1, #page[2], 2 do
    local field = page[2][i]
    if is_format_2 then
      rows[#rows + 1] = {period .. '\31' .. field, parse_numbers(page[2][i + 1] .. ' ' .. (call('HGET', 'limits', field) or ''))}
    else
      local account_id = string.sub(field, #'account:' + 1)
      rows[#rows + 1] = {account_id, get_balance(account_id)}
    end
  end
  for account_id, balance in pairs(stored_format == '1' and read_format_1() or {}) do
    if split_account_id(account_id) == period then rows[#rows + 1] = {account_id, balance} end
  end
  return {page[1], rows}
end

local function import_balance(account_id, values)
  add_amounts({account_id}, values[SPENT], 0, 0)
  for index = RESERVED, RESTORED do balances[account_id][index] = values[index] end
end

local function migrate_format_1()
  local old_balances, records = read_format_1()
  for account_id, balance in pairs(old_balances) do import_balance(account_id, balance) end
  for index, record in ipairs(records) do
    local worker_id, lease_end, account_id, amount = unpack(record)
    write_reservation(worker_id, index, {{account_id}, amount, 0, amount, 0, now})
    write_worker(worker_id, {sequence = 0, heartbeat = now, lease_end = lease_end})
  end
  for _, member in ipairs(call('ZRANGE', 'budgets', 0, -1)) do
    call('DEL', 'book:' .. member, prefix .. 'holds:' .. member)
  end
  call('DEL', 'budgets')
  for _, key in ipairs(call('ZRANGE', 'stamps', 0, -1)) do
    local route = string.match(key, '^(.*),"","cost"%]$')
    if route then
      call('HSET', 'costs', route .. ',"cost"]', call('HGET', 'lengths', key) or '')
      call('ZADD', 'costs:stamps', call('ZSCORE', 'stamps', key), route .. ',"cost"]')
      delete_keys('lengths', {key})
    end
  end
end

-- Calls `callback` with each pair of `items`, and then deletes `key`.
local function migrate_key(key, items, callback)
  for i = 1, #items, 2 do callback(items[i], items[i + 1]) end
  call('DEL', key)
end

-- The accounts of other periods, and the records of expired workers, have a TTL.
local function migrate_format_2(periods)
  for _, period in ipairs(periods) do
    migrate_key('accounts:' .. period, call('HGETALL', 'accounts:' .. period), function(owner, text)
      import_balance(period .. '\31' .. owner, parse_numbers(text))
    end)
  end
  migrate_key('limits', call('HGETALL', 'limits'), function(owner, text)
    local limit, version = unpack(parse_numbers(text))
    write_record('limit:' .. owner, limit, version, 0)
  end)
  migrate_key('leases', call('ZRANGE', 'leases', 0, -1, 'WITHSCORES'), function(worker_id, lease_end)
    local sequence, heartbeat = unpack(parse_numbers(call('GET', 'worker:' .. worker_id) or ''))
    write_worker(worker_id, {sequence = sequence or 0, heartbeat = heartbeat or now, lease_end = tonumber(lease_end)})
    call('DEL', 'worker:' .. worker_id)
    migrate_key('held:' .. worker_id, call('HGETALL', 'held:' .. worker_id), function(number, packed)
      write_reservation(worker_id, number, cmsgpack.unpack(packed))
    end)
  end)
end

-- The arguments are period labels. Workers of an older format cannot write to the new one, so their leases will expire.
function operations.upgrade_format(...)
  if stored_format ~= '1' and stored_format ~= '2' then return false end
  create_header(call('GET', 'epoch') or clock[1] .. clock[2])
  if stored_format == '1' then migrate_format_1() else migrate_format_2({...}) end
  write_changes()
  return call('SET', 'format', FORMAT)
end
