-- The accounting rules of `ledger.py` and `sqlite_ledger.py`.

local function restore_balance(account_id, known, is_same_epoch)
  local balance, total = edit_balance(account_id), edit_total(get_total_id(account_id))
  local amount = math.max(known[SPENT] - balance[is_same_epoch and SPENT or RESTORED], 0)
  add_amounts({account_id}, amount, 0, 0)
  balance[RESTORED], total[MISSING] = balance[RESTORED] + amount, total[MISSING] - amount
  if known[CREDIT_VERSION] > balance[CREDIT_VERSION] then
    balance[CREDIT], balance[CREDIT_VERSION] = known[CREDIT], known[CREDIT_VERSION]
  end
  if known[LIMIT_VERSION] > balance[LIMIT_VERSION] then set_override(account_id, known[OVERRIDE], known[LIMIT_VERSION]) end
end

local function restore_total(total_id, known, is_same_epoch)
  local total = edit_total(total_id)
  local amount = math.max(known - (is_same_epoch and total[RECORDED] + total[MISSING] or total[TOTAL_RESTORED]), 0)
  total[MISSING], total[TOTAL_RESTORED] = total[MISSING] + amount, total[TOTAL_RESTORED] + amount
end

local function adjust_limit(account_id, credit, limit)
  local balance = get_balance(account_id)
  local version = math.max(math.floor(now * 1e6), balance[CREDIT_VERSION] + 1, balance[LIMIT_VERSION] + 1)
  if credit ~= 0 then edit_balance(account_id)[CREDIT], balance[CREDIT_VERSION] = balance[CREDIT] + credit, version end
  if limit ~= cjson.null then set_override(account_id, limit, version) end
end

-- Returns the stage, the amount, the payload and the expiry time. Format 2 has a key for each job, and only a scan of
-- the whole server could list them, so a job is migrated when it is used.
local function read_job(job_id)
  local key = 'job:' .. job_id
  local stage, amount, payload = unpack(call('HMGET', key, 'stage', 'amount', 'ticket'))
  if stage then
    local ttl = call('TTL', key)
    write_record(key, tonumber(stage), tonumber(amount), payload, math.floor(now) + (ttl < 0 and MONTH_RETENTION or ttl))
    call('DEL', key)
  end
  return unpack(read_record(key))
end

local function update_job(job_id, account_ids, amount, payload, cost, retention_seconds)
  local is_start, stage, reserved, stored_payload = cost == cjson.null, read_job(job_id)
  if stage and (is_start or stage == JOB_ENDED) then return end
  amount = is_start and amount or 0
  local expires_at = math.floor(now) + retention_seconds
  write_record('job:' .. job_id, is_start and JOB_OPEN or JOB_ENDED, amount, stored_payload or payload, expires_at)
  add_amounts(account_ids, is_start and 0 or cost, amount - (reserved or 0), 0)
end

local function look_up_job(job_id, should_claim)
  local stage, amount, payload, expires_at = read_job(job_id)
  if should_claim and stage == JOB_OPEN then write_record('job:' .. job_id, JOB_CLAIMED, amount, payload, expires_at) end
  return {payload or false, stage ~= nil and stage ~= JOB_OPEN}
end

local function reserve_amount(worker_id, reservation)
  local amount, is_granted = reservation.max_amount, true
  for _, account_id in ipairs(reservation.account_ids) do
    local balance, policy_limit = get_balance(account_id), policy_limits[account_id]
    if balance[POLICY_LIMIT] ~= policy_limit then edit_balance(account_id)[POLICY_LIMIT] = policy_limit end
    local limit = (balance[OVERRIDE] == UNSET and policy_limit or balance[OVERRIDE]) + balance[CREDIT]
    local surplus = limit - balance[SPENT] - balance[RESERVED] - get_lost_amount(account_id) - reservation.min_amount
    local fraction = reservation.uncontended_fraction
    if balance[RESERVED] > 0 then
      fraction = surplus < reservation.max_amount - reservation.min_amount and reservation.contended_fraction or 0.5
    end
    amount, is_granted = math.min(amount, reservation.min_amount + math.floor(surplus * fraction)), is_granted and surplus >= 0
  end
  if is_granted then insert_reservation(worker_id, reservation, amount) end
  return is_granted and amount
end

local function start_epoch(batch)
  -- The key `epoch` is apart from the ledger, so it can outlast an eviction or a deletion of the ledger.
  local had_ledger = batch.requires_ledger or call('EXISTS', 'epoch') == 1
  create_header(batch.worker_id .. clock[1] .. clock[2])
  if had_ledger then header.unverified_hour = batch.hour end
  -- A new worker cannot know that the server lost data. If that is possible, it waits for the workers that do know.
  local info = redis.pcall('INFO', 'all')
  if type(info) ~= 'string' then info = '' end
  local may_have_lost_keys = had_ledger or string.find(info, 'cmdstat_flush') or string.find(info, '\nevicted_keys:[1-9]')
  local uptime = may_have_lost_keys and 0 or tonumber(string.match(info, 'uptime_in_seconds:(%d+)'))
  if uptime then header.grace_end = now + batch.grace_seconds - uptime end
end

local function apply_writes(batch)
  local worker_id = batch.worker_id
  for _, lost in ipairs(batch.lost_totals) do restore_total(lost[1], lost[2], lost[3] == header.epoch) end
  for _, lost in ipairs(batch.lost_balances) do restore_balance(lost[1], lost[2], lost[3] == header.epoch) end
  if batch.lost_reservations ~= cjson.null then
    for _, number in ipairs(list_members('holds:' .. worker_id)) do release_reservation(worker_id, number) end
    for _, reservation in ipairs(batch.lost_reservations) do insert_reservation(worker_id, reservation, reservation.amount) end
  end
  for _, cost in ipairs(batch.costs) do add_amounts({cost[1]}, cost[2], 0, 0) end
  for _, reservation_id in ipairs(batch.released_ids) do release_reservation(worker_id, format_integer(reservation_id)) end
  for _, update in ipairs(batch.job_updates) do update_job(unpack(update)) end
  if batch.should_resume then
    header.unverified_hour = ''
    for _, total_id in ipairs(list_total_ids(batch.hour)) do edit_total(total_id)[MISSING] = 0 end
  end
end

-- Returns the part of `BatchResult` that a repeated batch must get again.
local function run_batch(batch, worker)
  local is_new_ledger, last_sequence = not header.epoch, worker.sequence or 0
  if is_new_ledger then start_epoch(batch) end
  local has_other_epoch = batch.epoch ~= '' and batch.epoch ~= header.epoch
  local has_lost_data = has_other_epoch or last_sequence < batch.acknowledged_sequence
  if has_other_epoch then header.unverified_hour = batch.unverified_hour end
  if has_lost_data or #batch.lost_balances > 0 then
    header.grace_end = math.max(header.grace_end, now + batch.grace_seconds / (has_lost_data and 1 or 3))
  end
  local is_recovering = now < header.grace_end and header.grace_end <= now + batch.grace_seconds
  local is_new = batch.sequence > last_sequence
  worker.sequence = math.max(batch.sequence, last_sequence)
  renew_lease(batch.worker_id, worker, batch.lease_seconds)
  if is_new then apply_writes(batch) end
  local expired_worker_count, can_grant, amounts, jobs = expire_leases(batch.worker_id, worker), is_new and not is_recovering, {}, {}
  for _, adjustment in ipairs(can_grant and batch.adjustments or {}) do adjust_limit(unpack(adjustment)) end
  for i, reservation in ipairs(batch.reservations) do amounts[i] = can_grant and reserve_amount(batch.worker_id, reservation) end
  for i, lookup in ipairs(batch.job_lookups) do jobs[i] = look_up_job(unpack(lookup)) end
  local result = {is_new_ledger, has_lost_data, is_recovering, amounts, jobs, expired_worker_count}
  if is_new then worker.result = result end
  return result
end

-- Redis converts `true` to 1 and `false` to nil.
function operations.apply_batch(json)
  local batch = cjson.decode(json)
  if not stored_format then call('SET', 'format', FORMAT) end
  policy_limits = batch.limits
  local worker, account_ids, rows, known_totals = read_worker(batch.worker_id), {}, {}, {}
  local repeated_result = worker.sequence == batch.sequence and worker.result
  local result = repeated_result or run_batch(batch, worker)
  write_worker(batch.worker_id, worker)
  for account_id in pairs(batch.limits) do account_ids[account_id] = true end
  if batch.is_heartbeat then
    for _, total_id in ipairs(list_total_ids(batch.hour)) do account_ids[total_id .. '\31'] = true end
  end
  for account_id in pairs(account_ids) do
    local balance = get_balance(account_id)
    balance[LOST] = get_lost_amount(account_id)
    get_total(get_total_id(account_id))
    rows[#rows + 1] = {account_id, balance}
  end
  for total_id, total in pairs(totals) do known_totals[#known_totals + 1] = {total_id, total[RECORDED] + math.max(total[MISSING], 0)} end
  write_changes()
  if batch.is_heartbeat and not repeated_result then -- Leases must expire before their records do.
    call('SET', 'epoch', header.epoch, 'NX')
    delete_expired_records()
    write_header()
  end
  return {header.epoch, header.unverified_hour, rows, known_totals, result}
end

function operations.read_losses(hour)
  local rows = {}
  for _, total_id in ipairs(list_total_ids(hour)) do rows[#rows + 1] = {total_id, get_total(total_id)[MISSING]} end
  return {header.unverified_hour or (stored_format == tostring(FORMAT) and call('EXISTS', 'epoch') == 1 and hour) or '', rows}
end
