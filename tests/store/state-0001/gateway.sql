BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE batches (
	id VARCHAR NOT NULL,
	tenant VARCHAR NOT NULL,
	key_name VARCHAR,
	end_user VARCHAR,
	default_model VARCHAR,
	endpoint VARCHAR NOT NULL,
	input_file_id VARCHAR NOT NULL,
	labels JSON,
	output_expires_after_s BIGINT,
	status VARCHAR NOT NULL,
	model VARCHAR,
	errors JSON,
	output_file_id VARCHAR,
	error_file_id VARCHAR,
	created_at BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	in_progress_at BIGINT,
	finalizing_at BIGINT,
	cancelling_at BIGINT,
	ended_at BIGINT,
	total BIGINT NOT NULL,
	completed BIGINT NOT NULL,
	failed BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	cached_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	output_bytes BIGINT NOT NULL,
	error_bytes BIGINT NOT NULL,
	done BLOB NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "batches" VALUES('batch_18f6e9a6c6daf880dcb10eacd853a7e1','acme','main',NULL,NULL,'/v1/chat/completions','file-18f6e9a6c628eef4beb657fd311f98fb','{"run": "first"}',NULL,'completed','m','null','file-18f6e9a6c946b1be021048d99011f5ec','file-18f6e9a6c9530eda5e8f2373cdd56e13',1798882003,1798968403,1798882003,1798882003,NULL,1798882003,2,1,1,10,0,4,943,399,X'');
INSERT INTO "batches" VALUES('batch_18f6e9a6cb0073288dc3d66653469cde','acme','main',NULL,NULL,'/v1/chat/completions','file-18f6e9a6caa9d218fee52e3cfed88156','null',NULL,'in_progress','m','null',NULL,NULL,1798882003,1798968403,1798882003,NULL,NULL,NULL,4,2,0,20,0,8,1886,0,X'06');
CREATE TABLE files (
	id VARCHAR NOT NULL,
	tenant VARCHAR NOT NULL,
	filename VARCHAR NOT NULL,
	purpose VARCHAR NOT NULL,
	stored_as VARCHAR NOT NULL,
	bytes BIGINT NOT NULL,
	created_at BIGINT NOT NULL,
	expires_at BIGINT,
	PRIMARY KEY (id)
);
INSERT INTO "files" VALUES('file-18f6e9a6c628eef4beb657fd311f98fb','acme','in.jsonl','batch','file-18f6e9a6c628eef4beb657fd311f98fb',4457,1798882003,NULL);
INSERT INTO "files" VALUES('file-18f6e9a6c946b1be021048d99011f5ec','acme','batch_18f6e9a6c6daf880dcb10eacd853a7e1_output.jsonl','batch_output','batch_18f6e9a6c6daf880dcb10eacd853a7e1_output.jsonl',943,1798882003,NULL);
INSERT INTO "files" VALUES('file-18f6e9a6c9530eda5e8f2373cdd56e13','acme','batch_18f6e9a6c6daf880dcb10eacd853a7e1_error.jsonl','batch_output','batch_18f6e9a6c6daf880dcb10eacd853a7e1_error.jsonl',399,1798882003,NULL);
INSERT INTO "files" VALUES('file-18f6e9a6caa9d218fee52e3cfed88156','acme','in.jsonl','batch','file-18f6e9a6caa9d218fee52e3cfed88156',652,1798882003,NULL);
CREATE TABLE usage (
	day VARCHAR NOT NULL,
	tenant VARCHAR NOT NULL,
	model VARCHAR NOT NULL,
	requests BIGINT NOT NULL,
	failed BIGINT NOT NULL,
	prompt_tokens BIGINT NOT NULL,
	cached_tokens BIGINT NOT NULL,
	completion_tokens BIGINT NOT NULL,
	PRIMARY KEY (day, tenant, model)
);
INSERT INTO "usage" VALUES('2027-01-02','acme','m',4,1,30,0,12);
CREATE INDEX ix_files_tenant ON files (tenant);
CREATE INDEX ix_batches_tenant ON batches (tenant);
CREATE INDEX ix_batches_ended_at ON batches (ended_at);
COMMIT;
