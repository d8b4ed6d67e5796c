mod fake_pool;
mod properties;
mod scenarios;
