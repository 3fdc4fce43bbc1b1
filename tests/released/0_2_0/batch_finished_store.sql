BEGIN TRANSACTION;
CREATE TABLE accounts (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, spent, held, extra, policy_limit, credit, credit_stamp, restored) WITHOUT ROWID;
INSERT INTO "accounts" VALUES('2027-01customersacme',1804761266.4419038,280400000,0,0,5000000000,0,0,0);
CREATE TABLE costs (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL);
CREATE TABLE histories (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL);
INSERT INTO "histories" VALUES('["127.0.0.1:9/v1","nightly","gpt-6.2-sol","medium"]',1799404466650422,X'F20300003A750000');
CREATE TABLE holds (worker TEXT, number INTEGER, hold TEXT NOT NULL, PRIMARY KEY (worker, number)) WITHOUT ROWID;
CREATE TABLE jobs (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, stage INTEGER NOT NULL,
        amount INTEGER NOT NULL, ticket TEXT NOT NULL);
INSERT INTO "jobs" VALUES('batch a737d295734847278f44aeb6aa1e314e 1',1799663666.528383,2,0,'');
INSERT INTO "jobs" VALUES('batch a737d295734847278f44aeb6aa1e314e 2',1799663666.6285391,2,0,'');
CREATE TABLE ledger (epoch TEXT NOT NULL, grace_end REAL NOT NULL);
INSERT INTO "ledger" VALUES('8f3bcc95743e418bb53ca2d13f289751',0.0);
CREATE TABLE limits (who TEXT PRIMARY KEY, amount INTEGER NOT NULL, stamp INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE workers (id TEXT PRIMARY KEY, serial INTEGER NOT NULL, heard REAL NOT NULL,
        lease_end REAL NOT NULL, has_lapsed INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "workers" VALUES('74a739a705ac497c894cf10accc3ebb9',13,1799404467.6511796,1799404527.6511796,0);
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
