//! Draws a run's arrivals, critical time and workers on one time axis.

use anyhow::Result;
use plotters::prelude::*;

use super::{TICK, World};
use crate::model::{DEFAULT_PERCENTILE, Seconds, Sla};

const POINT_COUNT: f64 = 450.0;
const TEXT_COLOUR: RGBColor = RGBColor(55, 65, 81);
const GRID_COLOUR: RGBColor = RGBColor(229, 231, 235);
const REFERENCE_COLOUR: RGBColor = RGBColor(220, 38, 38);

/// Sizes and positions are in pixels.
const PAGE_SIZE: (u32, u32) = (960, 570);
const TITLE_POSITION: (i32, i32) = (56, 10);
const LEGEND_POSITION: (i32, i32) = (740, 12);
/// The vertical axis extends to this multiple of the largest value, and is never empty.
const Y_AXIS_MARGIN: f64 = 1.1;
const MIN_Y_AXIS_VALUE: f64 = 1e-3;

pub struct Plot {
    sla: Option<Sla>,
    /// The length of time that one point stands for.
    step: Seconds,
    points: Vec<PlotPoint>,
    /// The world's totals at the start of the current step.
    published_before: u64,
    worker_seconds_before: Seconds,
    /// The critical times of the messages that have finished in the current step.
    critical_times: Vec<Seconds>,
}

struct PlotPoint {
    at: Seconds,
    arrival_rate: f64,
    critical_time: Seconds,
    workers: f64,
}

struct Panel {
    title: String,
    colour: RGBColor,
    value: fn(&PlotPoint) -> f64,
    reference: Option<ReferenceLine>,
}

/// A horizontal line to compare the values with.
struct ReferenceLine {
    level: f64,
    name: String,
}

impl Plot {
    pub fn new(length: Seconds, sla: Option<Sla>) -> Self {
        let step = (length / POINT_COUNT).ceil().max(TICK);
        Self {
            sla,
            step,
            points: Vec::new(),
            published_before: 0,
            worker_seconds_before: 0.0,
            critical_times: Vec::new(),
        }
    }

    fn percentile(&self) -> f64 {
        self.sla.map_or(DEFAULT_PERCENTILE, |sla| sla.percentile())
    }

    pub fn record(&mut self, world: &World) {
        self.critical_times.extend(world.finished().iter().map(|(_, time)| time));
        if world.now() < (self.points.len() + 1) as f64 * self.step {
            return;
        }
        let rank = (self.critical_times.len() as f64 * self.percentile() / 100.0) as usize;
        let critical_time = if self.critical_times.is_empty() {
            0.0
        } else {
            let (_, at_rank, _) = self.critical_times.select_nth_unstable_by(rank, f64::total_cmp);
            *at_rank
        };
        let published = world.totals().published;
        self.points.push(PlotPoint {
            at: world.now() - self.step / 2.0,
            arrival_rate: (published - self.published_before) as f64 / self.step,
            critical_time,
            workers: (world.worker_seconds - self.worker_seconds_before) / self.step,
        });
        self.published_before = published;
        self.worker_seconds_before = world.worker_seconds;
        self.critical_times.clear();
    }

    /// `fixed` is the smallest fixed pool that keeps the SLA.
    pub fn svg(&self, fixed: Option<u32>) -> Result<String> {
        let panels = [
            Panel {
                title: "Arrivals, messages a second".into(),
                colour: RGBColor(100, 116, 139),
                value: |point| point.arrival_rate,
                reference: None,
            },
            Panel {
                title: format!("Critical time, p{} in seconds", self.percentile()),
                colour: RGBColor(5, 150, 105),
                value: |point| point.critical_time,
                reference: self
                    .sla
                    .map(|sla| ReferenceLine { level: sla.limit(), name: format!("SLA: {sla}") }),
            },
            Panel {
                title: "Workers".into(),
                colour: RGBColor(37, 99, 235),
                value: |point| point.workers,
                reference: fixed.map(|n| ReferenceLine {
                    level: n.into(),
                    name: format!("a fixed pool needs {n}"),
                }),
            },
        ];
        let length = self.points.len().max(1) as f64 * self.step;
        let (unit, unit_name) = match length {
            ..=300.0 => (1.0, "s"),
            ..=14_400.0 => (60.0, "min"),
            ..=345_600.0 => (3600.0, "h"),
            _ => (86_400.0, "d"),
        };
        let font = |size, colour: &RGBColor| ("sans-serif", size).into_font().color(colour);
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, PAGE_SIZE).into_drawing_area();
            page.fill(&WHITE)?;
            for (area, panel) in page.split_evenly((3, 1)).iter().zip(panels) {
                let line = self.points.iter().map(|point| (point.at / unit, (panel.value)(point)));
                let reference_level = panel.reference.as_ref().map(|line| line.level);
                let levels = line.clone().map(|(_, y)| y).chain(reference_level);
                let top = levels.fold(MIN_Y_AXIS_VALUE, f64::max) * Y_AXIS_MARGIN;
                area.draw_text(&panel.title, &font(18, &TEXT_COLOUR), TITLE_POSITION)?;
                let mut chart = (ChartBuilder::on(area).margin(8).margin_top(32).margin_right(24))
                    .x_label_area_size(22)
                    .y_label_area_size(48)
                    .build_cartesian_2d(0.0..length / unit, 0.0..top)?;
                (chart.configure_mesh().disable_x_mesh().y_labels(5).y_max_light_lines(0))
                    .bold_line_style(GRID_COLOUR)
                    .axis_style(GRID_COLOUR)
                    .label_style(font(15, &TEXT_COLOUR))
                    .x_label_formatter(&|x| format!("{} {unit_name}", *x as f32))
                    .y_label_formatter(&|y| (*y as f32).to_string())
                    .draw()?;
                let fill = AreaSeries::new(line, 0.0, panel.colour.mix(0.2));
                chart.draw_series(fill.border_style(panel.colour))?;
                if let Some(ReferenceLine { level, name }) = panel.reference {
                    let ends = [(0.0, level), (length / unit, level)];
                    chart.draw_series(DashedLineSeries::new(
                        ends,
                        6,
                        4,
                        REFERENCE_COLOUR.into(),
                    ))?;
                    area.draw_text(
                        &format!("- - {name}"),
                        &font(16, &REFERENCE_COLOUR),
                        LEGEND_POSITION,
                    )?;
                }
            }
            page.present()?;
        }
        Ok(svg)
    }
}
