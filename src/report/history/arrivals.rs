//! Arrival counts, stored compactly so that weeks of them fit at a resolution that shows bursts.

use anyhow::Result;
use itertools::Itertools;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::model::SERIES_STEP;

/// Each row holds the counts of one block of time.
const BLOCK_SECONDS: i64 = 600;
/// Older counts are merged from steps of `SERIES_STEP` seconds into steps of `COARSE_STEP`.
const FINE_RETENTION_SECONDS: i64 = 8 * 86_400;
const COARSE_STEP: i64 = 20;

/// In LEB128, each byte holds 7 bits of a number, lowest first. Its top bit says that more follow.
const LEB128_BITS: u32 = 7;
const LEB128_CONTINUATION: u8 = 0x80;

/// The number of messages that arrived in each `step` seconds, from the Unix time `at`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrivals {
    pub at: i64,
    pub step: i64,
    pub counts: Vec<u64>,
}

/// Adds pairs of a Unix time and a count to the pool's blocks.
pub(super) fn add(database: &Connection, pool: i64, counts: &[(i64, u64)]) -> Result<()> {
    let mut select = database
        .prepare_cached("SELECT counts FROM arrivals WHERE pool = ? AND step = ? AND at = ?")?;
    for new_counts in counts.chunk_by(|(a, _), (b, _)| a / BLOCK_SECONDS == b / BLOCK_SECONDS) {
        let (first_time, _) = new_counts[0];
        let at = first_time / BLOCK_SECONDS * BLOCK_SECONDS;
        let stored: Option<Vec<u8>> =
            select.query_row([pool, SERIES_STEP, at], |row| row.get(0)).optional()?;
        let mut counts = decode_leb128(&stored.unwrap_or_default());
        counts.resize((BLOCK_SECONDS / SERIES_STEP) as usize, 0);
        for (time, count) in new_counts {
            counts[((time - at) / SERIES_STEP) as usize] += count;
        }
        write_block(database, pool, &Arrivals { at, step: SERIES_STEP, counts })?;
    }
    Ok(())
}

/// Downsamples old blocks, and deletes those that end before `oldest`.
pub(super) fn compact(database: &Connection, now: i64, oldest: i64) -> Result<()> {
    const OLD_ROWS: &str =
        "FROM arrivals WHERE pool IN (SELECT id FROM pools) AND step = ? AND at < ?";
    let mut delete = database.prepare(&format!("DELETE {OLD_ROWS} RETURNING pool, at, counts"))?;
    let aged =
        delete.query_map([SERIES_STEP, now - FINE_RETENTION_SECONDS], |row| row.try_into())?;
    for (pool, at, encoded) in aged.collect::<Result<Vec<(i64, i64, Vec<u8>)>, _>>()? {
        let fine = decode_leb128(&encoded);
        let counts =
            fine.chunks((COARSE_STEP / SERIES_STEP) as usize).map(|part| part.iter().sum());
        write_block(database, pool, &Arrivals { at, step: COARSE_STEP, counts: counts.collect() })?;
    }
    for step in [SERIES_STEP, COARSE_STEP] {
        database.execute(&format!("DELETE {OLD_ROWS}"), [step, oldest - BLOCK_SECONDS])?;
    }
    Ok(())
}

pub(super) fn since(database: &Connection, pool: &str, since: i64) -> Result<Vec<Arrivals>> {
    let mut select = database.prepare(
        "SELECT at, step, counts FROM arrivals \
         WHERE pool = (SELECT id FROM pools WHERE name = ?) AND at > ? ORDER BY at",
    )?;
    let blocks = select.query_map(params![pool, since - BLOCK_SECONDS], |row| {
        let (at, step, encoded): (i64, i64, Vec<u8>) = row.try_into()?;
        let skipped_steps = (since - at).max(0) / step.max(1);
        let counts = decode_leb128(&encoded).into_iter().skip(skipped_steps as usize).collect();
        Ok(Arrivals { at: at + skipped_steps * step, step, counts })
    })?;
    Ok(blocks.try_collect()?)
}

fn write_block(database: &Connection, pool: i64, block: &Arrivals) -> Result<()> {
    let mut insert = database.prepare_cached("REPLACE INTO arrivals VALUES (?, ?, ?, ?)")?;
    insert.execute(params![pool, block.step, block.at, encode_leb128(&block.counts)])?;
    Ok(())
}

fn encode_leb128(counts: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(counts.len());
    for mut count in counts.iter().copied() {
        while count >= LEB128_CONTINUATION.into() {
            bytes.push(count as u8 | LEB128_CONTINUATION);
            count >>= LEB128_BITS;
        }
        bytes.push(count as u8);
    }
    bytes
}

fn decode_leb128(bytes: &[u8]) -> Vec<u64> {
    let decode_number = |bytes: &[u8]| {
        let digits = bytes.iter().rev().map(|byte| u64::from(byte & !LEB128_CONTINUATION));
        digits.fold(0, |number, digit| (number << LEB128_BITS) | digit)
    };
    let is_last_byte = |byte: &u8| byte & LEB128_CONTINUATION == 0;
    bytes.split_inclusive(is_last_byte).map(decode_number).collect()
}
