//! Reads a trace from a spreadsheet or a log export.

use chrono::{DateTime, NaiveDateTime};

use super::trace::{Form, Row, Trace};
use crate::model::{Seconds, in_seconds};

const TIME_COLUMNS: [&str; 8] =
    ["offset_s", "offset", "time", "timestamp", "@timestamp", "datetime", "date", "sent"];
/// Numbers from here up count from 1970, not from the start of the trace.
const EPOCH_FROM: Seconds = 1e8;
const FORMS: &str = "a trace has the header `offset_s,work` or `offset_s,count`, \
                     or is a plain list of times";

impl Trace {
    /// An error begins with its row, where it has one.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let layout = Layout::find(text)?;
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(layout.delimiter)
            .from_reader(&text.as_bytes()[layout.start..]);
        let (mut record, mut rows) = (csv::StringRecord::new(), Vec::new());
        while reader.read_record(&mut record).map_err(|error| error.to_string())? {
            // A spreadsheet's `#REF!` is no comment.
            let is_comment =
                record.get(0).is_some_and(|cell| cell == "#" || cell.starts_with("# "));
            if !is_comment && record.iter().any(|cell| !cell.trim().is_empty()) {
                rows.push(layout.row(&record).map_err(|cause| {
                    // The reader's position is from before any blank rows that it passed over.
                    let from = layout.start + record.position().map_or(0, |at| at.byte() as usize);
                    let at = text.len() - text[from..].trim_start().len();
                    format!("row {}: {cause}", text[..at].matches('\n').count() + 1)
                })?);
            }
        }
        rows.sort_by(|a, b| a.at.total_cmp(&b.at));
        if layout.form == Form::Counts {
            rows.dedup_by(|row, kept| {
                kept.value += if row.at == kept.at { row.value } else { 0.0 };
                row.at == kept.at
            });
        }
        let first = rows.first().ok_or_else(|| format!("there are no messages: {FORMS}"))?.at;
        let start = (first >= EPOCH_FROM).then(|| {
            rows.iter_mut().for_each(|row| row.at -= first);
            DateTime::from_timestamp_millis((first * 1000.0) as i64)
        });
        Ok(Self { form: layout.form, rows, start: start.flatten() })
    }
}

struct Layout {
    /// Where the rows begin in the text.
    start: usize,
    delimiter: u8,
    form: Form,
    /// The columns of the time and of the value, and how many there are in all.
    time: usize,
    value: usize,
    width: usize,
    /// The name of a second and last column that is neither `work` nor `count`.
    unknown: Option<String>,
}

impl Layout {
    /// Passes over titles and comments to the header, or to the first time of a plain list.
    fn find(text: &str) -> Result<Self, String> {
        let mut start = 0;
        for (index, line) in text.split_inclusive('\n').enumerate() {
            let delimiter = [';', '\t', '|'].into_iter().find(|d| line.contains(*d)).unwrap_or(',');
            let cells: Vec<_> = (line.split(delimiter))
                .map(|cell| cell.trim().trim_matches('"').trim().to_lowercase().replace(' ', "_"))
                .collect();
            let column = |name: &str| cells.iter().position(|cell| cell == name);
            let (form, value) = match (column("work"), column("count")) {
                (Some(work), None) => (Form::Work, work),
                (None, Some(count)) => (Form::Counts, count),
                _ => (Form::Times, 0),
            };
            let (delimiter, width) = (delimiter as u8, cells.len());
            let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
            let time = TIME_COLUMNS.into_iter().find_map(column);
            // Beside offsets, a column of another name is more likely a slip than a remark.
            let misnamed = form == Form::Times && filled > 1 && column("offset_s").is_some();
            if let Some(time) = time.filter(|_| !misnamed && !line.starts_with('#')) {
                let other = (0..width).find(|it| *it != time && !cells[*it].is_empty());
                let other = other.filter(|_| form == Form::Times && filled == 2);
                let (value, unknown) = (other.unwrap_or(value), other.map(|it| cells[it].clone()));
                let start = start + line.len();
                return Ok(Self { start, delimiter, form, time, value, width, unknown });
            }
            let is_data = cells.iter().any(|cell| seconds(&cell.replace('_', " ")).is_ok());
            if misnamed || is_data && filled > 1 {
                return Err(format!(
                    "row {}: cannot tell what the columns are: {FORMS}",
                    index + 1
                ));
            } else if is_data {
                let time = cells.iter().position(|cell| !cell.is_empty()).unwrap_or(0);
                return Ok(Self { start, delimiter, form, time, value, width, unknown: None });
            }
            start += line.len();
        }
        Err(format!("no row has a time in seconds or like 2027-01-04T09:30:15Z: {FORMS}"))
    }

    fn row(&self, record: &csv::StringRecord) -> Result<Row, String> {
        if record.iter().skip(self.width).any(|cell| !cell.trim().is_empty()) {
            return Err("it has more columns than the first: write decimals with a point".into());
        }
        let cell = |column| record.get(column).unwrap_or_default().trim();
        let (at, text) = (seconds(cell(self.time))?, cell(self.value));
        if let Some(name) = self.unknown.as_ref().filter(|_| amount(text).is_some()) {
            return Err(format!(
                "cannot tell what the numbers under `{name}` are: name that column `count` or \
                 `work`, or remove it if each row is one message"
            ));
        }
        if self.delimiter == b',' && may_be_thousands(cell(self.time)) {
            return Err(format!(
                "`{}` can be read two ways: write it without a comma",
                cell(self.time)
            ));
        }
        let value = match self.form {
            Form::Times => 1.0,
            Form::Work => amount(text).ok_or_else(|| {
                format!("`{text}` is no amount of work: write a number, where 1 is the mean")
            })?,
            Form::Counts => count(text).ok_or_else(|| {
                format!("`{text}` is no count: write a whole number in digits alone")
            })?,
        };
        Ok(Row { at, value })
    }
}

/// No separator, since 1.000 is one to some and a thousand to others. With an exponent it is clear.
fn count(text: &str) -> Option<f64> {
    match text.contains(['e', 'E']) {
        true => amount(text).filter(|count| count.fract() == 0.0),
        false => Some(text.strip_suffix(".0").unwrap_or(text).parse::<u64>().ok()? as f64),
    }
}

fn may_be_thousands(text: &str) -> bool {
    text.split_once(',')
        .is_some_and(|(whole, rest)| whole.len() <= 3 && !whole.starts_with('0') && rest.len() == 3)
}

/// A comma that is left inside a cell is a decimal comma.
fn amount(text: &str) -> Option<f64> {
    let number = text.parse().or_else(|_| text.replacen(',', ".", 1).parse()).ok();
    number.filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// Seconds, milliseconds or finer since 1970, or ISO 8601, which is UTC unless it names a zone.
fn seconds(text: &str) -> Result<Seconds, String> {
    if let Some(number) = amount(text) {
        return Ok(in_seconds(number));
    }
    let iso = text.to_uppercase().replacen(' ', "T", 1).replace(',', ".");
    let plain = |form| NaiveDateTime::parse_from_str(&iso, form).map(|time| time.and_utc());
    let time = (iso.parse().or_else(|_| plain("%Y-%m-%dT%H:%M:%S%.f")))
        .or_else(|_| plain("%Y-%m-%dT%H:%M"))
        .map_err(|_| format!("`{text}` is no time: write seconds, or like 2027-01-04T09:30:15Z"))?;
    Ok(time.timestamp_micros() as f64 / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(text: &str) -> Vec<(Seconds, f64)> {
        Trace::parse(text).unwrap().rows.iter().map(|row| (row.at, row.value)).collect()
    }

    #[test]
    fn a_trace_as_people_save_it_reads_as_a_clean_one() {
        for text in [
            "offset_s,work\n0,1\n1.5,0.25\n",
            "offset_s,work\r0,1\r# a remark\r1.5,0.25",
            "Offset_s;Work\r\n0;1\r\n;\r\n\r\n1,5;0,25\r\n",
            "Orders, week 1\n\n\"work\"\t\"offset_s\"\tnote\n0.25\t1.5\tlate\n1\t0\t\n",
            "# exported\ntimestamp,work\n2027-01-04 10:30:16.5+01:00,0.25\n2027-01-04T09:30:15Z,1",
            "time,work\n1799055015000,1\n1799055016500,0.25",
        ] {
            assert_eq!(rows(text), [(0.0, 1.0), (1.5, 0.25)], "{text}");
        }
        assert_eq!(rows("2027-01-04 09:31\n2027-01-04T09:30:00\n"), [(0.0, 1.0), (60.0, 1.0)]);
        assert_eq!(rows("offset_s,count\n5,1\n0,2\n5,3"), [(0.0, 2.0), (5.0, 4.0)]);
        assert_eq!(rows("offset_s,count\n0,1.200E+03"), [(0.0, 1200.0)]);
        assert_eq!(rows("time,level\n5,info"), [(5.0, 1.0)]);
    }

    #[test]
    fn what_is_wrong_or_ambiguous_is_named_with_its_row() {
        for (text, expected) in [
            ("offset_s,work\n0,1\n\n1,x", "row 4: `x` is no amount of work"),
            ("offset_s;count\n0;1.000", "row 2: `1.000` is no count"),
            ("offset_s,work\n0,5,1,5", "row 2: it has more columns"),
            ("offset_s,cuont\n0,5", "row 1: cannot tell what the columns are"),
            ("0,5\n1,5", "row 1: cannot tell what the columns are"),
            ("time\n01/02/2027 09:30", "row 2: `01/02/2027 09:30` is no time"),
            ("offset_s,work\n#REF!,1", "row 2: `#REF!` is no time"),
            ("Time,Value\n0,120", "row 2: cannot tell what the numbers under `value` are"),
            ("offset_s,work\n\"1,200\",1", "row 2: `1,200` can be read two ways"),
            ("1\n-2", "row 2: `-2` is no time"),
            ("offset_s,work\n", "there are no messages"),
        ] {
            let error = Trace::parse(text).unwrap_err();
            assert!(error.starts_with(expected), "{text}: {error}");
        }
    }
}
