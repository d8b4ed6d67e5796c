//! Draws a run's arrivals, critical time and workers on one time axis.

use anyhow::Result;
use plotters::prelude::*;

use super::{TICK, World};
use crate::model::{Seconds, Sla};

const POINTS: f64 = 450.0;
const INK: RGBColor = RGBColor(55, 65, 81);
const GRID: RGBColor = RGBColor(229, 231, 235);
const LIMIT: RGBColor = RGBColor(220, 38, 38);

pub struct Plot {
    sla: Option<Sla>,
    /// The length of time that one point stands for.
    step: Seconds,
    points: Vec<Point>,
    /// The point in the making: the totals when it began, and its critical times.
    published: u64,
    paid: Seconds,
    times: Vec<Seconds>,
}

struct Point {
    at: Seconds,
    arrival_rate: f64,
    critical_time: Seconds,
    workers: f64,
}

struct Panel {
    title: String,
    colour: RGBColor,
    value: fn(&Point) -> f64,
    /// A level to compare with, and its name.
    mark: Option<(f64, String)>,
}

impl Plot {
    pub fn new(length: Seconds, sla: Option<Sla>) -> Self {
        let step = (length / POINTS).ceil().max(TICK);
        Self { sla, step, points: Vec::new(), published: 0, paid: 0.0, times: Vec::new() }
    }

    fn percentile(&self) -> f64 {
        self.sla.map_or(95.0, |sla| sla.percentile())
    }

    pub fn record(&mut self, world: &World) {
        self.times.extend(world.finished().iter().map(|(_, time)| time));
        if world.now() < (self.points.len() + 1) as f64 * self.step {
            return;
        }
        let rank = (self.times.len() as f64 * self.percentile() / 100.0) as usize;
        let published = world.totals().published;
        self.points.push(Point {
            at: world.now() - self.step / 2.0,
            arrival_rate: (published - self.published) as f64 / self.step,
            critical_time: match self.times.is_empty() {
                true => 0.0,
                false => *self.times.select_nth_unstable_by(rank, f64::total_cmp).1,
            },
            workers: (world.paid - self.paid) / self.step,
        });
        (self.published, self.paid) = (published, world.paid);
        self.times.clear();
    }

    /// `fixed` is the smallest fixed pool that keeps the SLA.
    pub fn svg(&self, fixed: Option<u32>) -> Result<String> {
        let panels = [
            Panel {
                title: "Arrivals, messages a second".into(),
                colour: RGBColor(100, 116, 139),
                value: |point| point.arrival_rate,
                mark: None,
            },
            Panel {
                title: format!("Critical time, p{} in seconds", self.percentile()),
                colour: RGBColor(5, 150, 105),
                value: |point| point.critical_time,
                mark: self.sla.map(|sla| (sla.limit(), format!("SLA: {sla}"))),
            },
            Panel {
                title: "Workers".into(),
                colour: RGBColor(37, 99, 235),
                value: |point| point.workers,
                mark: fixed.map(|n| (n.into(), format!("a fixed pool needs {n}"))),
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
            let page = SVGBackend::with_string(&mut svg, (960, 570)).into_drawing_area();
            page.fill(&WHITE)?;
            for (area, panel) in page.split_evenly((3, 1)).iter().zip(panels) {
                let line = self.points.iter().map(|point| (point.at / unit, (panel.value)(point)));
                let levels = line.clone().map(|(_, y)| y).chain(panel.mark.as_ref().map(|m| m.0));
                let top = levels.fold(1e-3, f64::max) * 1.1;
                area.draw_text(&panel.title, &font(18, &INK), (56, 10))?;
                let mut chart = (ChartBuilder::on(area).margin(8).margin_top(32).margin_right(24))
                    .x_label_area_size(22)
                    .y_label_area_size(48)
                    .build_cartesian_2d(0.0..length / unit, 0.0..top)?;
                (chart.configure_mesh().disable_x_mesh().y_labels(5).y_max_light_lines(0))
                    .bold_line_style(GRID)
                    .axis_style(GRID)
                    .label_style(font(15, &INK))
                    .x_label_formatter(&|x| format!("{} {unit_name}", *x as f32))
                    .y_label_formatter(&|y| (*y as f32).to_string())
                    .draw()?;
                let fill = AreaSeries::new(line, 0.0, panel.colour.mix(0.2));
                chart.draw_series(fill.border_style(panel.colour))?;
                if let Some((level, name)) = panel.mark {
                    let ends = [(0.0, level), (length / unit, level)];
                    chart.draw_series(DashedLineSeries::new(ends, 6, 4, LIMIT.into()))?;
                    area.draw_text(&format!("- - {name}"), &font(16, &LIMIT), (740, 12))?;
                }
            }
            page.present()?;
        }
        Ok(svg)
    }
}
