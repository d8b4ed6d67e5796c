//! One step of a rule: a condition, and what it does to the count.

use std::{cmp::Ordering, fmt};

/// Values this close, relative to their size, differ only by the rounding of floats.
pub const TOLERANCE: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub when: Condition,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Condition {
    pub operator: Operator,
    pub threshold: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Above,
    AtLeast,
    Below,
    AtMost,
    Equal,
    Unequal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    By(i32),
    Percent(f64),
    To(u32),
}

impl Operator {
    /// In the order for parsing: `>=` comes before its prefix `>`.
    pub const ALL: [Self; 6] =
        [Self::AtLeast, Self::AtMost, Self::Equal, Self::Unequal, Self::Above, Self::Below];

    pub fn sign(self) -> &'static str {
        match self {
            Self::Above => ">",
            Self::AtLeast => ">=",
            Self::Below => "<",
            Self::AtMost => "<=",
            Self::Equal => "==",
            Self::Unequal => "!=",
        }
    }
}

impl Condition {
    pub fn holds(self, value: f64) -> bool {
        let equal = (value - self.threshold).abs() <= TOLERANCE * self.threshold.abs();
        let order = if equal { Ordering::Equal } else { value.total_cmp(&self.threshold) };
        match self.operator {
            Operator::Above => order.is_gt(),
            Operator::AtLeast => order.is_ge(),
            Operator::Below => order.is_lt(),
            Operator::AtMost => order.is_le(),
            Operator::Equal => order.is_eq(),
            Operator::Unequal => order.is_ne(),
        }
    }
}

impl Step {
    /// Whether the step is meant to scale out. An exact count is, unless it is meant to scale in.
    pub fn adds(&self) -> bool {
        match self.change {
            Change::To(count) => count > 0 && !self.removes(),
            change => change.direction().is_gt(),
        }
    }

    /// Whether the step is meant to scale in. An exact count is if it is zero, or if its condition
    /// is `<`, `<=` or `==`.
    pub fn removes(&self) -> bool {
        use Operator::{AtMost, Below, Equal};
        match self.change {
            Change::To(count) => count == 0 || matches!(self.when.operator, Below | AtMost | Equal),
            change => change.direction().is_lt(),
        }
    }
}

impl Change {
    /// `Greater` if it adds workers, `Less` if it removes some, and `Equal` for an exact count.
    pub fn direction(self) -> Ordering {
        match self {
            Self::By(delta) => delta.cmp(&0),
            Self::Percent(percent) => percent.partial_cmp(&0.0).unwrap_or(Ordering::Equal),
            Self::To(_) => Ordering::Equal,
        }
    }

    /// The new count. A percentage is rounded towards zero, but is at least `min_change` workers.
    pub fn applied_to(self, count: u32, min_change: u32) -> u32 {
        match self {
            Self::By(delta) => count.saturating_add_signed(delta),
            Self::To(exact) => exact,
            Self::Percent(percent) => {
                let size = (f64::from(count) * percent.abs() / 100.0 + TOLERANCE) as u32;
                match self.direction() {
                    Ordering::Greater => count.saturating_add(size.max(min_change)),
                    Ordering::Less => count.saturating_sub(size.max(min_change)),
                    Ordering::Equal => count,
                }
            }
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::By(delta) => write!(f, "{delta:+}"),
            Self::Percent(percent) => write!(f, "{percent:+}%"),
            Self::To(count) => write!(f, "={count}"),
        }
    }
}
