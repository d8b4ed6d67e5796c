//! Reads a trace from a spreadsheet or a log export.

use chrono::{DateTime, NaiveDateTime};

use super::trace::{Trace, TraceFormat, TraceRow};
use crate::model::{Seconds, in_seconds};

const TIME_COLUMNS: [&str; 8] =
    ["offset_s", "offset", "time", "timestamp", "@timestamp", "datetime", "date", "sent"];
/// A time of at least this value is a Unix time, not an offset from the start of the trace.
const MIN_UNIX_TIME: Seconds = 1e8;
const FORMAT_HINT: &str = "a trace has the header `offset_s,work` or `offset_s,count`, \
                     or is a plain list of times";

impl Trace {
    /// An error begins with its row, where it has one.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let layout = CsvLayout::find(text)?;
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(layout.delimiter)
            .from_reader(&text.as_bytes()[layout.start..]);
        let mut record = csv::StringRecord::new();
        let mut rows = Vec::new();
        while reader.read_record(&mut record).map_err(|error| error.to_string())? {
            // A spreadsheet's `#REF!` is not a comment.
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
        if layout.format == TraceFormat::Counts {
            rows.dedup_by(|row, kept| {
                let is_duplicate = row.at == kept.at;
                if is_duplicate {
                    kept.value += row.value;
                }
                is_duplicate
            });
        }
        let first = rows.first().ok_or_else(|| format!("there are no messages: {FORMAT_HINT}"))?.at;
        let mut start = None;
        if first >= MIN_UNIX_TIME {
            for row in &mut rows {
                row.at -= first;
            }
            start = DateTime::from_timestamp_millis((first * 1000.0) as i64);
        }
        Ok(Self { format: layout.format, rows, start })
    }
}

struct CsvLayout {
    /// Where the rows begin in the text.
    start: usize,
    delimiter: u8,
    format: TraceFormat,
    time_column: usize,
    value_column: usize,
    column_count: usize,
    /// The name of the value column, if the file has only two and it is not `work` or `count`.
    unrecognized_column: Option<String>,
}

impl CsvLayout {
    /// Skips titles and comments, up to the header or the first time of a plain list.
    fn find(text: &str) -> Result<Self, String> {
        let mut start = 0;
        for (index, line) in text.split_inclusive('\n').enumerate() {
            let delimiter = [';', '\t', '|'].into_iter().find(|d| line.contains(*d)).unwrap_or(',');
            let cells: Vec<_> = (line.split(delimiter))
                .map(|cell| cell.trim().trim_matches('"').trim().to_lowercase().replace(' ', "_"))
                .collect();
            let column = |name: &str| cells.iter().position(|cell| cell == name);
            let (format, value_column) = match (column("work"), column("count")) {
                (Some(work), None) => (TraceFormat::Work, work),
                (None, Some(count)) => (TraceFormat::Counts, count),
                _ => (TraceFormat::Times, 0),
            };
            let mut layout = Self {
                start,
                delimiter: delimiter as u8,
                format,
                time_column: 0,
                value_column,
                column_count: cells.len(),
                unrecognized_column: None,
            };
            let filled_columns: Vec<usize> =
                (0..cells.len()).filter(|&index| !cells[index].is_empty()).collect();
            // Next to `offset_s`, an unknown column is more likely a misspelling than a note.
            let misnamed = format == TraceFormat::Times
                && filled_columns.len() > 1
                && column("offset_s").is_some();
            if let Some(time_column) = TIME_COLUMNS.into_iter().find_map(column)
                && !misnamed
                && !line.starts_with('#')
            {
                // This line is the header.
                layout.start += line.len();
                layout.time_column = time_column;
                if format == TraceFormat::Times
                    && let [first, second] = filled_columns[..]
                {
                    layout.value_column = if first == time_column { second } else { first };
                    layout.unrecognized_column = Some(cells[layout.value_column].clone());
                }
                return Ok(layout);
            }
            let is_data = cells.iter().any(|cell| parse_time(&cell.replace('_', " ")).is_ok());
            if misnamed || (is_data && filled_columns.len() > 1) {
                return Err(format!(
                    "row {}: cannot tell what the columns are: {FORMAT_HINT}",
                    index + 1
                ));
            }
            if is_data {
                layout.time_column = filled_columns.first().copied().unwrap_or(0);
                return Ok(layout);
            }
            start += line.len();
        }
        Err(format!("no row has a time in seconds or like 2027-01-04T09:30:15Z: {FORMAT_HINT}"))
    }

    fn row(&self, record: &csv::StringRecord) -> Result<TraceRow, String> {
        if record.iter().skip(self.column_count).any(|cell| !cell.trim().is_empty()) {
            return Err("it has more columns than the first: write decimals with a point".into());
        }
        let cell = |column| record.get(column).unwrap_or_default().trim();
        let time_text = cell(self.time_column);
        let at = parse_time(time_text)?;
        let text = cell(self.value_column);
        if let Some(name) =
            self.unrecognized_column.as_ref().filter(|_| parse_non_negative(text).is_some())
        {
            return Err(format!(
                "cannot tell what the numbers under `{name}` are: name that column `count` or \
                 `work`, or remove it if each row is one message"
            ));
        }
        if self.delimiter == b',' && may_be_thousands(time_text) {
            return Err(format!("`{time_text}` can be read two ways: write it without a comma"));
        }
        let value = match self.format {
            TraceFormat::Times => 1.0,
            TraceFormat::Work => parse_non_negative(text).ok_or_else(|| {
                format!("`{text}` is no amount of work: write a number, where 1 is the mean")
            })?,
            TraceFormat::Counts => parse_count(text).ok_or_else(|| {
                format!("`{text}` is no count: write a whole number in digits alone")
            })?,
        };
        Ok(TraceRow { at, value })
    }
}

/// Rejects separators, because `1.000` is one in some locales and a thousand in others. A number
/// with an exponent is unambiguous.
fn parse_count(text: &str) -> Option<f64> {
    if text.contains(['e', 'E']) {
        return parse_non_negative(text).filter(|count| count.fract() == 0.0);
    }
    let digits = text.strip_suffix(".0").unwrap_or(text);
    Some(digits.parse::<u64>().ok()? as f64)
}

fn may_be_thousands(text: &str) -> bool {
    text.split_once(',')
        .is_some_and(|(whole, rest)| whole.len() <= 3 && !whole.starts_with('0') && rest.len() == 3)
}

/// A comma that is left inside a cell is a decimal comma.
fn parse_non_negative(text: &str) -> Option<f64> {
    let number = text.parse().or_else(|_| text.replacen(',', ".", 1).parse()).ok();
    number.filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// Seconds, milliseconds or finer since 1970, or ISO 8601, which is UTC unless it names a zone.
fn parse_time(text: &str) -> Result<Seconds, String> {
    if let Some(number) = parse_non_negative(text) {
        return Ok(in_seconds(number));
    }
    let iso = text.to_uppercase().replacen(' ', "T", 1).replace(',', ".");
    let plain = |format| NaiveDateTime::parse_from_str(&iso, format).map(|time| time.and_utc());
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
