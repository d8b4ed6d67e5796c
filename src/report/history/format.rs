//! The versions of the database's format. A file of any earlier one opens whole.

use anyhow::{Result, ensure};
use rusqlite::Connection;

/// Each leads from the format before it. Add to the end, and never change one that was released.
const MIGRATIONS: &[&str] = &[include_str!("format-1.sql")];

/// The file's format, which is 0 if it is new. This only reads.
pub fn check(database: &Connection) -> Result<usize> {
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
