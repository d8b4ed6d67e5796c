//! The steps of one rule, and whether they agree with each other.

use std::cmp::Reverse;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    problem::{Problem, Within},
    signal::Signal,
    values::{Parse, Text},
};
use crate::model::{Change, Condition, Operator, Step};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StepKeys {
    /// One of >, >=, <, <=, == and !=, and a value in the metric's unit: ">= 2s".
    when: String,
    /// Such as "+1", "-2", "+30%", "-25%" or "=5".
    change: Text<Change>,
}

impl Parse for Change {
    fn parse(text: &str) -> Result<Self, String> {
        let normalized: String = text.replace(['−', '–'], "-").split_whitespace().collect();
        let change = match (normalized.strip_prefix('='), normalized.strip_suffix('%')) {
            (Some(count), _) => count.parse().ok().map(Self::To),
            // Without a sign, 5 could be five more or five in all.
            _ if !normalized.starts_with(['+', '-']) && normalized != "0" => None,
            (_, Some(percent)) => {
                percent.parse().ok().filter(|p: &f64| p.is_finite()).map(Self::Percent)
            }
            _ => normalized.parse().ok().map(Self::By),
        };
        change.ok_or_else(|| {
            format!(
                "`{text}` is not a change: write it with its sign and in quotes, \
                 like \"+1\", \"-2\", \"+30%\" or \"=5\""
            )
        })
    }
}

/// The steps, with the most extreme first.
pub(super) fn check(keys: Vec<StepKeys>, signal: &Signal) -> Result<Vec<Step>, Problem> {
    if keys.is_empty() {
        return Err(Problem::new("add a step, such as { when = \">= 100\", change = \"+1\" }"));
    }
    let mut steps: Vec<Step> = Vec::new();
    for (index, StepKeys { when: text, change: Text(change) }) in keys.iter().enumerate() {
        let when = parse_condition(text, signal).map_err(|cause| Problem::at("when", cause));
        let step = Step { when: when.within(index)?, change: *change };
        for (other, StepKeys { when: other_text, .. }) in steps.iter().zip(&keys) {
            if let Some(conflict) = conflict(&step, other) {
                return Err(Problem::new(format!("`{other_text}` and `{text}` {conflict}")))
                    .within(index);
            }
        }
        steps.push(step);
    }
    // A step is more extreme the more of the other steps' conditions it implies.
    let specificity =
        |step: &Step| steps.iter().filter(|wider| implies(step.when, wider.when)).count();
    Ok(steps.iter().copied().sorted_by_key(|step| Reverse(specificity(step))).collect())
}

fn parse_condition(text: &str, signal: &Signal) -> Result<Condition, String> {
    let normalized = text.trim().replace('≥', ">=").replace('≤', "<=");
    let (operator, value) = (Operator::ALL.into_iter())
        .find_map(|operator| Some((operator, normalized.strip_prefix(operator.sign())?)))
        .ok_or_else(|| {
            format!("`{text}` is not a condition: begin it with >, >=, <, <=, == or !=")
        })?;
    Ok(Condition { operator, threshold: signal.parse_value(value)? })
}

fn conflict(a: &Step, b: &Step) -> Option<&'static str> {
    let overlap =
        test_values(a.when, b.when).any(|value| a.when.holds(value) && b.when.holds(value));
    let directions = [a, b].map(|step| step.change.direction());
    let opposed = directions[0].is_ne() && directions[0] == directions[1].reverse();
    match (implies(a.when, b.when), implies(b.when, a.when)) {
        (true, true) => Some("are the same condition: keep one of them"),
        (false, false) if overlap => Some(
            "contradict each other, as both can match and neither is the more extreme: \
             move the thresholds apart",
        ),
        _ if overlap && opposed => Some(
            "contradict each other, as both can match and one adds workers while the other \
             removes them: turn an operator or a sign round",
        ),
        _ => None,
    }
}

/// Whether `wide` holds wherever `narrow` does.
fn implies(narrow: Condition, wide: Condition) -> bool {
    test_values(narrow, wide).all(|value| !narrow.holds(value) || wide.holds(value))
}

/// One value from each interval in which neither condition changes its result.
fn test_values(a: Condition, b: Condition) -> impl Iterator<Item = f64> {
    [f64::MIN, a.threshold, a.threshold.midpoint(b.threshold), b.threshold, f64::MAX].into_iter()
}
