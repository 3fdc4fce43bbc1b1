-- The ledger is one hash with no TTL. So a `volatile-*` policy never evicts it, and no policy can evict a part of it.
-- Each field is a record: a MessagePack array of its values, followed by its expiry time, or 0 if it has none.

local SPENT, RESERVED, EXTRA, POLICY_LIMIT, CREDIT, CREDIT_VERSION, RESTORED, OVERRIDE, LIMIT_VERSION, LOST = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local RECORDED, MISSING, TOTAL_RESTORED = 1, 2, 3
local balances, changed_ids, totals, policy_limits = {}, {}, {}, {}

local function read_record(field)
  local packed = call('HGET', 'ledger', field)
  return packed and cmsgpack.unpack(packed) or {}
end

-- Returns whether the field is new.
local function write_record(field, ...)
  return call('HSET', 'ledger', field, cmsgpack.pack({...})) == 1
end

local function delete_record(field)
  call('HDEL', 'ledger', field)
end

-- A set is one string with a NUL on both sides of each member, so that an update needs no loop in Lua.
local function list_members(field)
  local members = {}
  for member in string.gmatch(read_record(field)[1] or '', '%Z+') do members[#members + 1] = member end
  return members
end

-- Returns whether the set was empty.
local function add_member(field, member, expires_at)
  return write_record(field, (read_record(field)[1] or '\0') .. member .. '\0', expires_at or 0)
end

-- Returns whether the set is now empty.
local function remove_member(field, member)
  local text = read_record(field)[1] or '\0'
  local first, last = string.find(text, '\0' .. member .. '\0', 1, true)
  if first then text = string.sub(text, 1, first) .. string.sub(text, last + 1) end
  if #text > 1 then write_record(field, text, 0) else delete_record(field) end
  return #text == 1
end

local header = {}
header.epoch, header.grace_end, header.unverified_hour, header.next_lease_check, header.sweep_cursor = unpack(read_record('header'))

local function create_header(epoch)
  header = {epoch = epoch, grace_end = 0, unverified_hour = '', next_lease_check = 0, sweep_cursor = '0'}
  call('SET', 'epoch', epoch)
end

local function write_header()
  write_record('header', header.epoch, header.grace_end, header.unverified_hour, header.next_lease_check, header.sweep_cursor, 0)
end

local function get_expiry_time(period)
  return math.floor(now) + (#period > 10 and HOUR_RETENTION or #period > 7 and DAY_RETENTION or MONTH_RETENTION)
end

local function get_total_id(account_id)
  return string.match(account_id, '^(.*)\31')
end

local function get_total(total_id)
  if not totals[total_id] then
    local total = read_record('total:' .. total_id)
    totals[total_id] = total[RECORDED] and total or {0, 0, 0, get_expiry_time((split_account_id(total_id)))}
  end
  return totals[total_id]
end

local function edit_total(total_id)
  local total = get_total(total_id)
  total.is_changed = true
  return total
end

-- Returns the ids of the totals in the hour, the day and the month of the label `hour`.
local function list_total_ids(hour)
  local total_ids = {}
  for _, length in ipairs({7, 10, 13}) do
    for _, total_id in ipairs(list_members('totals:' .. string.sub(hour, 1, length))) do total_ids[#total_ids + 1] = total_id end
  end
  return total_ids
end

local function get_balance(account_id)
  if not balances[account_id] then
    local period, owner = split_account_id(account_id)
    local balance, override = read_record('account:' .. account_id), read_record('limit:' .. owner)
    if not balance[SPENT] then balance = {0, 0, 0, policy_limits[account_id] or 0, 0, 0, 0, get_expiry_time(period)} end
    balance.expires_at, balance[OVERRIDE], balance[LIMIT_VERSION] = balance[RESTORED + 1], override[1] or UNSET, override[2] or 0
    balances[account_id] = balance
  end
  return balances[account_id]
end

local function get_lost_amount(account_id)
  if split_account_id(account_id) <= (header.unverified_hour or '') then return UNBOUNDED end
  return math.max(get_total(get_total_id(account_id))[MISSING], 0)
end

local function edit_balance(account_id)
  changed_ids[account_id] = true
  return get_balance(account_id)
end

local function set_override(account_id, limit, version)
  local balance, _, owner = edit_balance(account_id), split_account_id(account_id)
  balance[OVERRIDE], balance[LIMIT_VERSION] = limit, version
  write_record('limit:' .. owner, limit, version, 0)
end

local function add_amounts(account_ids, spent, reserved, extra)
  for _, account_id in ipairs(account_ids) do
    local balance = edit_balance(account_id)
    local change = math.max(spent, -balance[SPENT])
    if change ~= 0 then
      local total = edit_total(get_total_id(account_id))
      balance[SPENT], total[RECORDED] = balance[SPENT] + change, total[RECORDED] + change
    end
    balance[RESERVED] = math.max(balance[RESERVED] + reserved, 0)
    balance[EXTRA] = math.max(balance[EXTRA] + extra, 0)
  end
end

local function write_changes()
  for account_id in pairs(changed_ids) do
    local values = {unpack(balances[account_id], 1, RESTORED)}
    values[RESTORED + 1] = balances[account_id].expires_at
    write_record('account:' .. account_id, unpack(values))
  end
  for total_id, total in pairs(totals) do
    if total.is_changed and write_record('total:' .. total_id, unpack(total)) then
      add_member('totals:' .. split_account_id(total_id), total_id, total[#total])
    end
  end
  write_header()
end
