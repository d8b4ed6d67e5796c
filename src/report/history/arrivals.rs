//! Counts of arrivals, packed so that weeks of them fit at a step that still shows bursts.

use anyhow::Result;
use itertools::Itertools;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::model::SERIES_STEP;

/// The seconds that a row covers.
const BLOCK: i64 = 600;
/// After this many seconds, counts are kept at the coarse step.
const FINE_FOR: i64 = 8 * 86_400;
const COARSE_STEP: i64 = 20;

/// The messages that arrived in each `step` seconds from `at`, in seconds since 1970.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrivals {
    pub at: i64,
    pub step: i64,
    pub counts: Vec<u64>,
}

pub(super) fn add(database: &Connection, pool: i64, counts: &[(i64, u64)]) -> Result<()> {
    let mut find = database
        .prepare_cached("SELECT counts FROM arrivals WHERE pool = ? AND step = ? AND at = ?")?;
    for new in counts.chunk_by(|a, b| a.0 / BLOCK == b.0 / BLOCK) {
        let at = new[0].0 / BLOCK * BLOCK;
        let known: Option<Vec<u8>> =
            find.query_row([pool, SERIES_STEP, at], |row| row.get(0)).optional()?;
        let mut counts = unpack(&known.unwrap_or_default());
        counts.resize((BLOCK / SERIES_STEP) as usize, 0);
        new.iter().for_each(|(time, count)| counts[((time - at) / SERIES_STEP) as usize] += count);
        put(database, pool, &Arrivals { at, step: SERIES_STEP, counts })?;
    }
    Ok(())
}

pub(super) fn thin(database: &Connection, now: i64, oldest: i64) -> Result<()> {
    const OLDER: &str =
        "FROM arrivals WHERE pool IN (SELECT id FROM pools) AND step = ? AND at < ?";
    let mut take = database.prepare(&format!("DELETE {OLDER} RETURNING pool, at, counts"))?;
    let aged = take.query_map([SERIES_STEP, now - FINE_FOR], |row| row.try_into())?;
    for (pool, at, packed) in aged.collect::<Result<Vec<(i64, i64, Vec<u8>)>, _>>()? {
        let fine = unpack(&packed);
        let counts =
            fine.chunks((COARSE_STEP / SERIES_STEP) as usize).map(|part| part.iter().sum());
        put(database, pool, &Arrivals { at, step: COARSE_STEP, counts: counts.collect() })?;
    }
    for step in [SERIES_STEP, COARSE_STEP] {
        database.execute(&format!("DELETE {OLDER}"), [step, oldest - BLOCK])?;
    }
    Ok(())
}

pub(super) fn since(database: &Connection, pool: &str, since: i64) -> Result<Vec<Arrivals>> {
    let mut find = database.prepare(
        "SELECT at, step, counts FROM arrivals \
         WHERE pool = (SELECT id FROM pools WHERE name = ?) AND at > ? ORDER BY at",
    )?;
    let blocks = find.query_map(params![pool, since - BLOCK], |row| {
        let (at, step, packed): (i64, i64, Vec<u8>) = row.try_into()?;
        let early = (since - at).max(0) / step.max(1);
        let counts = unpack(&packed).into_iter().skip(early as usize).collect();
        Ok(Arrivals { at: at + early * step, step, counts })
    })?;
    Ok(blocks.try_collect()?)
}

fn put(database: &Connection, pool: i64, block: &Arrivals) -> Result<()> {
    let mut insert = database.prepare_cached("REPLACE INTO arrivals VALUES (?, ?, ?, ?)")?;
    insert.execute(params![pool, block.step, block.at, pack(&block.counts)])?;
    Ok(())
}

fn pack(counts: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(counts.len());
    for mut count in counts.iter().copied() {
        while count >= 0x80 {
            bytes.push(count as u8 | 0x80);
            count >>= 7;
        }
        bytes.push(count as u8);
    }
    bytes
}

fn unpack(bytes: &[u8]) -> Vec<u64> {
    let number =
        |bytes: &[u8]| bytes.iter().rfold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
    bytes.split_inclusive(|byte| *byte < 0x80).map(number).collect()
}
