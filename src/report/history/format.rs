//! The database's schema versions. A file of an earlier version is migrated without loss.

use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::{Connection, OpenFlags};

/// Each script upgrades from the previous version. Append new ones; never change a released one.
const MIGRATIONS: &[&str] = &[include_str!("format-1.sql")];

/// The operating system caches the file too, so SQLite's own cache can be small.
const CACHE_KIB: i32 = 256;

/// Opens the file without changing it. Fails if a newer queuepace has written it.
pub fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let database = Connection::open_with_flags(path, flags)?;
    // SQLite takes a negative size as KiB.
    database.pragma_update(None, "cache_size", -CACHE_KIB)?;
    supported_version(&database)?;
    Ok(database)
}

/// The file's schema version, which is 0 for a new file.
fn supported_version(database: &Connection) -> Result<usize> {
    let format: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        format as usize <= MIGRATIONS.len(),
        "it has format {format}, from a newer queuepace: upgrade, or move the file away"
    );
    Ok(format as usize)
}

pub fn migrate(database: &mut Connection) -> Result<()> {
    for (statements, format) in MIGRATIONS.iter().zip(1..).skip(supported_version(database)?) {
        let transaction = database.transaction()?;
        transaction.execute_batch(statements)?;
        transaction.pragma_update(None, "user_version", format)?;
        transaction.commit()?;
    }
    Ok(())
}
