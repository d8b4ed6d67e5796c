//! The versions of the database's format. A file of any earlier one opens whole.

use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::{Connection, OpenFlags};

/// Each leads from the format before it. Add to the end, and never change one that was released.
const MIGRATIONS: &[&str] = &[include_str!("format-1.sql")];

/// Opens the file, if its format is known. This only reads.
pub fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let database = Connection::open_with_flags(path, flags)?;
    // The system caches the file too, so 256 kB of our own memory will do.
    database.pragma_update(None, "cache_size", -256)?;
    check(&database)?;
    Ok(database)
}

/// The file's format, which is 0 if it is new.
fn check(database: &Connection) -> Result<usize> {
    let format: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        format as usize <= MIGRATIONS.len(),
        "it has format {format}, from a newer queuepace: upgrade, or move the file away"
    );
    Ok(format as usize)
}

pub fn migrate(database: &mut Connection) -> Result<()> {
    for (statements, format) in MIGRATIONS.iter().zip(1..).skip(check(database)?) {
        let step = database.transaction()?;
        step.execute_batch(statements)?;
        step.pragma_update(None, "user_version", format)?;
        step.commit()?;
    }
    Ok(())
}
