//! The samples of a metric, and the statistics that reduce several values to one.

use super::Metrics;

/// The latest value from a source: `Ok(None)` until the first has come, or the error.
pub type Latest<T> = Result<Option<T>, String>;

#[derive(Clone, Copy, Debug)]
pub enum Sample<'a> {
    Missing,
    /// One value, or one for each worker.
    Values(Summary),
    /// The critical times of these messages, finished and waiting.
    Times(&'a Metrics),
}

impl Sample<'_> {
    /// A sample of the finite values. It is missing if there are none.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let all = values.into_iter().filter(|value| value.is_finite()).map(Summary::of);
        all.reduce(Summary::merge).map_or(Self::Missing, |all| {
            // Workers have no order, so their average stands for the last value.
            Self::Values(Summary { last: all.get(Statistic::Average), ..all })
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Statistic {
    #[default]
    Average,
    Min,
    Max,
    Total,
    Last,
    Count,
}

/// Every statistic of a non-empty sequence of values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    count: f64,
    total: f64,
    min: f64,
    max: f64,
    last: f64,
}

impl Summary {
    pub fn of(value: f64) -> Self {
        Self { count: 1.0, total: value, min: value, max: value, last: value }
    }

    /// The summary of these values followed by the `later` ones.
    pub fn merge(self, later: Self) -> Self {
        Self {
            count: self.count + later.count,
            total: self.total + later.total,
            min: self.min.min(later.min),
            max: self.max.max(later.max),
            last: later.last,
        }
    }

    pub fn get(&self, statistic: Statistic) -> f64 {
        match statistic {
            Statistic::Average => self.total / self.count,
            Statistic::Min => self.min,
            Statistic::Max => self.max,
            Statistic::Total => self.total,
            Statistic::Last => self.last,
            Statistic::Count => self.count,
        }
    }
}
