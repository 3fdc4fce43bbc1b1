BEGIN TRANSACTION;
CREATE TABLE accounts (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, spent, held, extra, policy_limit, credit, credit_stamp, restored) WITHOUT ROWID;
INSERT INTO "accounts" VALUES('2027-01customersacme',1804761262.0811563,0,375194000,0,5000000000,0,0,0);
CREATE TABLE costs (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL);
CREATE TABLE histories (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL);
CREATE TABLE holds (worker TEXT, number INTEGER, hold TEXT NOT NULL, PRIMARY KEY (worker, number)) WITHOUT ROWID;
CREATE TABLE jobs (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, stage INTEGER NOT NULL,
        amount INTEGER NOT NULL, ticket TEXT NOT NULL);
INSERT INTO "jobs" VALUES('batch 4f8e0ce755ae42118481e9df391d3503 1',1804761262.0843015,0,375194000,'');
CREATE TABLE ledger (epoch TEXT NOT NULL, grace_end REAL NOT NULL);
INSERT INTO "ledger" VALUES('c5b965213ba24251a5e07408ab8d90e0',0.0);
CREATE TABLE limits (who TEXT PRIMARY KEY, amount INTEGER NOT NULL, stamp INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE workers (id TEXT PRIMARY KEY, serial INTEGER NOT NULL, heard REAL NOT NULL,
        lease_end REAL NOT NULL, has_lapsed INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "workers" VALUES('99fea4416e124daa97d37a7a21b30148',6,1799404464.1267903,1799404524.1267903,0);
CREATE INDEX histories_by_stamp ON histories (stamp);
CREATE INDEX costs_by_stamp ON costs (stamp);
CREATE INDEX accounts_by_end ON accounts (keep_until);
CREATE INDEX workers_by_lease ON workers (has_lapsed, lease_end);
CREATE INDEX jobs_by_end ON jobs (keep_until);
CREATE VIEW budgets AS SELECT id, spent AS spent_by_departed FROM accounts;
CREATE VIEW shares AS SELECT id, 0 AS spent, held AS reserved, held AS estimate FROM accounts;
COMMIT;
PRAGMA user_version = 2;
PRAGMA journal_mode = WAL;
