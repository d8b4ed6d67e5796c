//! Arrivals as they were recorded, and the messages that a run makes of them.

use chrono::{DateTime, Utc};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, LogNormal};

use super::Load;
use crate::model::{Seconds, Span};

/// A run holds its messages in memory, at 16 bytes each.
const MOST_MESSAGES: f64 = 2e8;
const LONGEST_RUN: Seconds = 400.0 * 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    pub at: Seconds,
    /// Its service time.
    pub work: Seconds,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub(super) form: Form,
    /// In order of time.
    pub(super) rows: Vec<Row>,
    /// The date and time of offset 0, if the trace has dates.
    pub start: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    /// A row is one message.
    Times,
    /// A row is one message, and its value is its service time over the mean.
    Work,
    /// A row's value is the number of messages from its time to the next row's.
    Counts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Row {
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
    /// Of the lognormal service times that are drawn where the trace has none.
    pub spread: f64,
    pub seed: u64,
}

impl Trace {
    pub(super) fn counts(rows: Vec<Row>) -> Self {
        Self { form: Form::Counts, rows, start: None }
    }

    /// From pairs of an offset and the number of messages up to the next offset.
    pub fn recorded(start: DateTime<Utc>, counts: impl Iterator<Item = (Seconds, f64)>) -> Self {
        let rows = counts.map(|(at, value)| Row { at, value }).collect();
        Self { start: Some(start), ..Self::counts(rows) }
    }

    /// How long the row at `index` lasts. The last one lasts as long as the one before it.
    fn interval(&self, index: usize) -> Seconds {
        let index = index.min(self.rows.len().saturating_sub(2));
        match (self.form, self.rows.get(index..index + 2)) {
            (Form::Counts, Some([row, next])) => next.at - row.at,
            (Form::Counts, _) => 1.0,
            _ => 0.0,
        }
    }

    pub fn replay(&self, replay: &Replay) -> Result<Load, String> {
        let end = self.rows.last().map_or(0.0, |last| last.at + self.interval(self.rows.len()));
        let slice = replay.from..replay.length.map_or(f64::INFINITY, |length| replay.from + length);
        let rows = || self.rows.iter().enumerate().filter(|(_, row)| slice.contains(&row.at));
        let count =
            |row: &Row| replay.scale * if self.form == Form::Counts { row.value } else { 1.0 };
        let total: f64 = rows().map(|(_, row)| count(row)).sum();
        let length = replay.length.unwrap_or(end - replay.from);
        within_limits(total, length)?;

        let mut random = ChaCha8Rng::seed_from_u64(replay.seed);
        let work = LogNormal::new(-replay.spread.powi(2) / 2.0, replay.spread)
            .map_err(|error| format!("the spread of service times is wrong: {error}"))?;
        let mut messages = Vec::with_capacity(total as usize);
        for (index, row) in rows() {
            let (first, interval) = (messages.len(), self.interval(index));
            // Adding a random fraction rounds up as often as the remainder says.
            for _ in 0..(count(row) + random.random::<f64>()) as u64 {
                let work =
                    if self.form == Form::Work { row.value } else { work.sample(&mut random) };
                let at = row.at - slice.start + interval * random.random::<f64>();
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

pub(super) fn within_limits(messages: f64, length: Seconds) -> Result<(), String> {
    if messages <= MOST_MESSAGES && length <= LONGEST_RUN {
        return Ok(());
    }
    Err(format!(
        "{messages:.0} messages over {:.0} days are too many: a run takes up to 200 million over \
         400 days, so choose a part with --from and --duration",
        length / 86_400.0
    ))
}
