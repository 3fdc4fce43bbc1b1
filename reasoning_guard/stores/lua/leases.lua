-- The set `holds:WORKER` lists a worker's reservations, and `leases` the live workers that have any.

local function read_worker(worker_id)
  local worker = {}
  worker.sequence, worker.heartbeat, worker.lease_end, worker.has_expired, worker.result = unpack(read_record('worker:' .. worker_id))
  return worker
end

local function write_worker(worker_id, worker)
  local expires_at = math.ceil(worker.lease_end) + WORKER_RETENTION_SECONDS
  write_record('worker:' .. worker_id, worker.sequence, worker.heartbeat, worker.lease_end, worker.has_expired or false, worker.result or false, expires_at)
end

local function get_reservation_field(worker_id, number)
  return 'hold:' .. worker_id .. ':' .. number
end

-- `record` has the order of `schema.ReservationRecord`.
local function write_reservation(worker_id, number, record)
  write_record(get_reservation_field(worker_id, number), record, 0)
  if add_member('holds:' .. worker_id, number) then add_member('leases', worker_id) end
end

local function insert_reservation(worker_id, reservation, amount)
  local extra = math.max(amount - reservation.base_amount, 0)
  local record = {reservation.account_ids, amount, extra, reservation.initial_cost, reservation.cost_per_second, now}
  write_reservation(worker_id, format_integer(reservation.id), record)
  add_amounts(reservation.account_ids, 0, amount, extra)
end

local function release_reservation(worker_id, number)
  local record = read_record(get_reservation_field(worker_id, number))[1]
  if record then
    delete_record(get_reservation_field(worker_id, number))
    if remove_member('holds:' .. worker_id, number) then remove_member('leases', worker_id) end
    add_amounts(record[1], 0, -record[2], -record[3])
  end
end

-- Replaces a worker's reservations with their estimated cost, or reverts that if `sign` is -1.
local function charge_reservations(worker_id, last_heartbeat, sign)
  for _, number in ipairs(list_members('holds:' .. worker_id)) do
    local account_ids, amount, extra, initial_cost, cost_per_second, created_at = unpack(read_record(get_reservation_field(worker_id, number))[1])
    local seconds = math.max(last_heartbeat + HEARTBEAT_MARGIN_SECONDS - created_at, 0)
    local cost = math.min(amount, initial_cost + math.floor(cost_per_second * seconds))
    add_amounts(account_ids, sign * cost, -sign * amount, -sign * extra)
  end
end

local function renew_lease(worker_id, worker, lease_seconds)
  if worker.has_expired then
    charge_reservations(worker_id, worker.heartbeat, -1)
    add_member('leases', worker_id)
  end
  worker.heartbeat, worker.lease_end, worker.has_expired = now, now + lease_seconds, false
  header.next_lease_check = math.min(header.next_lease_check, worker.lease_end)
end

-- The record of `own_worker` is not written yet. Returns the number of workers whose lease expired.
local function expire_leases(own_id, own_worker)
  local worker_count = 0
  if now < header.next_lease_check then return 0 end
  header.next_lease_check = own_worker.lease_end
  for _, worker_id in ipairs(list_members('leases')) do
    local worker = worker_id == own_id and own_worker or read_worker(worker_id)
    if worker.lease_end <= now then
      charge_reservations(worker_id, worker.heartbeat, 1)
      remove_member('leases', worker_id)
      worker.has_expired, worker_count = true, worker_count + 1
      write_worker(worker_id, worker)
    else
      header.next_lease_check = math.min(header.next_lease_check, worker.lease_end)
    end
  end
  return worker_count
end

-- Scans one page of the ledger.
local function delete_expired_records()
  local page = call('HSCAN', 'ledger', header.sweep_cursor, 'COUNT', 200)
  header.sweep_cursor = page[1]
  for i = 1, #page[2], 2 do
    local field, record = page[2][i], cmsgpack.unpack(page[2][i + 1])
    if record[#record] > 0 and record[#record] < now then
      delete_record(field)
      local worker_id = string.match(field, '^worker:(.*)')
      for _, number in ipairs(worker_id and list_members('holds:' .. worker_id) or {}) do
        delete_record(get_reservation_field(worker_id, number))
        delete_record('holds:' .. worker_id)
      end
    end
  end
end
