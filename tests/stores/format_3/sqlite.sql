-- A store in format 3, which every later version must open. Do not edit. Its dates are far in the future so that nothing expires.
PRAGMA user_version = 3;
BEGIN TRANSACTION;
CREATE TABLE accounts (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, spent, held, extra, policy_limit, credit, credit_stamp, restored) WITHOUT ROWID;
INSERT INTO "accounts" VALUES('2100-01tenantsacme',4105296000.0,80000000,600000000,50000000,2000000000,500000000,1799404868629300,0);
INSERT INTO "accounts" VALUES('2100-01triage',4105296000.0,300000000,200000000,50000000,1000000000,0,0,50000000);
CREATE TABLE costs (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL);
INSERT INTO "costs" VALUES('["api.example","triage","cost"]',4102444800000000,X'09000000');
CREATE TABLE documents (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL);
INSERT INTO "documents" VALUES('study',4102444800000000,X'7B22636F6D7061726564223A337D');
CREATE TABLE histories (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL);
INSERT INTO "histories" VALUES('["api.example","triage","model","low"]',4102444800000000,X'64000000D4FEFFFF');
CREATE TABLE holds (worker TEXT, number INTEGER, hold TEXT NOT NULL, PRIMARY KEY (worker, number)) WITHOUT ROWID;
INSERT INTO "holds" VALUES('live',7,'[["2100-01\u001ftriage\u001f", "2100-01\u001ftenants\u001facme"], 200000000, 50000000, 20000000, 1000000, 1799404868.6293008]');
CREATE TABLE jobs (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, stage INTEGER NOT NULL,
        amount INTEGER NOT NULL, ticket TEXT NOT NULL);
INSERT INTO "jobs" VALUES('open job',4105296000.0,0,400000000,'payload');
INSERT INTO "jobs" VALUES('ended job',4105296000.0,2,0,'done');
CREATE TABLE ledger (epoch TEXT NOT NULL, grace_end REAL NOT NULL, unverified_hour TEXT NOT NULL DEFAULT '', marker TEXT);
INSERT INTO "ledger" VALUES('d03ae35e152c437f8c6f0ba698665391',1799404868.6293008,'','d03ae35e152c437f8c6f0ba698665391');
CREATE TABLE limits (who TEXT PRIMARY KEY, amount INTEGER NOT NULL, stamp INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "limits" VALUES('tenantsacme',3000000000,1799404868629300);
CREATE TABLE totals (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, recorded INTEGER NOT NULL,
        missing INTEGER NOT NULL, restored INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "totals" VALUES('2100-01partial',4105296000.0,0,250000000,250000000);
INSERT INTO "totals" VALUES('2100-01tenants',4105296000.0,80000000,0,0);
INSERT INTO "totals" VALUES('2100-01triage',4105296000.0,300000000,0,0);
CREATE TABLE workers (id TEXT PRIMARY KEY, serial INTEGER NOT NULL, heard REAL NOT NULL,
        lease_end REAL NOT NULL, has_lapsed INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "workers" VALUES('live',0,1799404868.6293008,4799404868.6293011,0);
CREATE INDEX histories_by_stamp ON histories (stamp);
CREATE INDEX costs_by_stamp ON costs (stamp);
CREATE INDEX accounts_by_end ON accounts (keep_until);
CREATE INDEX workers_by_lease ON workers (has_lapsed, lease_end);
CREATE INDEX jobs_by_end ON jobs (keep_until);
CREATE INDEX documents_by_stamp ON documents (stamp);
COMMIT;
