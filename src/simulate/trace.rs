//! A trace of arrivals, and how it is expanded into the messages of a simulation.

use chrono::{DateTime, Utc};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, LogNormal};

use super::{Load, Message};
use crate::model::{Seconds, Span};

/// A run holds its messages in memory, at 16 bytes each.
const MAX_MESSAGES: f64 = 2e8;
const MAX_RUN_LENGTH: Seconds = 400.0 * 86_400.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub(super) format: TraceFormat,
    /// In order of time.
    pub(super) rows: Vec<TraceRow>,
    /// The date and time of offset 0, if the trace has dates.
    pub start: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TraceFormat {
    /// A row is one message.
    Times,
    /// A row is one message, and its value is its service time over the mean.
    Work,
    /// A row's value is the number of messages from its time to the next row's.
    Counts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TraceRow {
    pub at: Seconds,
    pub value: f64,
}

/// How a trace becomes messages.
#[derive(Clone, Debug)]
pub struct Replay {
    /// The part to play. Without a length it runs to the end.
    pub from: Seconds,
    pub length: Option<Seconds>,
    /// How many messages each recorded one stands for.
    pub scale: f64,
    pub service_time: Seconds,
    /// The sigma of the lognormal distribution of service times, unless the trace has them.
    pub spread: f64,
    pub seed: u64,
}

impl Trace {
    pub(super) fn counts(rows: Vec<TraceRow>) -> Self {
        Self { format: TraceFormat::Counts, rows, start: None }
    }

    /// From pairs of an offset and the number of messages up to the next offset.
    pub fn recorded(start: DateTime<Utc>, counts: impl Iterator<Item = (Seconds, f64)>) -> Self {
        let rows = counts.map(|(at, value)| TraceRow { at, value }).collect();
        Self { start: Some(start), ..Self::counts(rows) }
    }

    /// How long the row at `index` lasts. The last one lasts as long as the one before it.
    fn interval(&self, index: usize) -> Seconds {
        let index = index.min(self.rows.len().saturating_sub(2));
        match (self.format, self.rows.get(index..index + 2)) {
            (TraceFormat::Counts, Some([row, next])) => next.at - row.at,
            (TraceFormat::Counts, _) => 1.0,
            _ => 0.0,
        }
    }

    pub fn replay(&self, replay: &Replay) -> Result<Load, String> {
        let end = self.rows.last().map_or(0.0, |last| last.at + self.interval(self.rows.len()));
        let time_range =
            replay.from..replay.length.map_or(f64::INFINITY, |length| replay.from + length);
        let rows = || self.rows.iter().enumerate().filter(|(_, row)| time_range.contains(&row.at));
        let count = |row: &TraceRow| {
            replay.scale * if self.format == TraceFormat::Counts { row.value } else { 1.0 }
        };
        let total: f64 = rows().map(|(_, row)| count(row)).sum();
        let length = replay.length.unwrap_or(end - replay.from);
        check_run_size(total, length)?;

        let mut random = ChaCha8Rng::seed_from_u64(replay.seed);
        // With this mu, the mean of the distribution is 1.
        let relative_work = LogNormal::new(-replay.spread.powi(2) / 2.0, replay.spread)
            .map_err(|error| format!("the spread of service times is wrong: {error}"))?;
        let mut messages = Vec::with_capacity(total as usize);
        for (index, row) in rows() {
            let first = messages.len();
            let interval = self.interval(index);
            // Stochastic rounding: a count of 2.3 gives 3 messages with a probability of 0.3.
            for _ in 0..(count(row) + random.random::<f64>()) as u64 {
                let work = if self.format == TraceFormat::Work {
                    row.value
                } else {
                    relative_work.sample(&mut random)
                };
                let at = row.at - time_range.start + interval * random.random::<f64>();
                messages.push(Message { at, work: work * replay.service_time });
            }
            messages[first..].sort_unstable_by(|a, b| a.at.total_cmp(&b.at));
        }
        if messages.is_empty() {
            return Err(format!(
                "no message falls in the part that is played; the trace ends at {}",
                Span(end)
            ));
        }
        Ok(Load { messages, length })
    }
}

pub(super) fn check_run_size(messages: f64, length: Seconds) -> Result<(), String> {
    if messages <= MAX_MESSAGES && length <= MAX_RUN_LENGTH {
        return Ok(());
    }
    Err(format!(
        "{messages:.0} messages over {:.0} days are too many: a run takes up to 200 million over \
         400 days, so choose a part with --from and --duration",
        length / 86_400.0
    ))
}
