//! Drawing figures against a size, as lines in panels. The size is on a logarithmic scale.

use super::chart::{label, svg};

/// In pixels: a panel's size, and the margins of its plot at the left and the top.
const PANEL: (f64, usize) = (430.0, 260);
const MARGINS: (f64, usize) = (56.0, 36);
const PLOT: (f64, f64) = (270.0, 180.0);
/// Lines often coincide, so each has its own dashes as well as its own colour.
const STYLES: [(&str, &str); 7] = [
    ("#0072b2", "none"),
    ("#d55e00", "9 5"),
    ("#009e73", "2 4"),
    ("#cc79a7", "12 4 2 4"),
    ("#e69f00", "5 9"),
    ("#56b4e9", "6 2"),
    ("#000", "1 2"),
];

pub struct Panel {
    pub title: &'static str,
    pub x_name: &'static str,
    /// Whether the figures are on a logarithmic scale too.
    pub is_logarithmic: bool,
    /// Each line's name and points.
    pub lines: Vec<(String, Vec<[f64; 2]>)>,
}

/// A power of two, as in "64K".
fn size(log: i32) -> String {
    format!("{}{}", 1 << (log % 10), ["", "K", "M", "G"][log as usize / 10])
}

impl Panel {
    fn draw(&self) -> Vec<String> {
        let points = || self.lines.iter().flat_map(|line| &line.1);
        let logs = points().map(|point| point[0].log2());
        let (first, last) = (logs.clone().fold(f64::MAX, f64::min), logs.fold(0.0, f64::max));
        let scaled = |y: f64| if self.is_logarithmic { y.log10() } else { y };
        let most = points().map(|point| scaled(point[1])).fold(0.0, f64::max);
        let steps = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
        let step = steps.into_iter().find(|step| most <= 6.0 * step).unwrap_or(most);
        let top = (most / step).ceil() * step;
        let x_of = |log: f64| MARGINS.0 + PLOT.0 * (log - first) / (last - first);
        let y_of = |y: f64| MARGINS.1 + (PLOT.1 * (1.0 - y / top)) as usize;
        let mut parts = vec![
            label(10.0, 14, "start", self.title),
            label(x_of((first + last) / 2.0), y_of(0.0) + 30, "middle", self.x_name),
        ];
        for y in (0..=(top / step) as u32).map(|index| f64::from(index) * step) {
            parts.push(format!(
                r##"<path d="M{} {}h{}" stroke="#ddd"/>"##,
                MARGINS.0,
                y_of(y),
                PLOT.0
            ));
            let value = if self.is_logarithmic { 10f64.powf(y) } else { y };
            parts.push(label(MARGINS.0 - 6.0, y_of(y), "end", &value.to_string()));
        }
        for log in (first as i32..=last as i32).step_by(((last - first) / 6.0).ceil() as usize) {
            parts.push(label(x_of(log.into()), y_of(0.0) + 13, "middle", &size(log)));
        }
        for (index, ((name, points), (colour, dashes))) in self.lines.iter().zip(STYLES).enumerate()
        {
            let path: Vec<_> = points
                .iter()
                .map(|&[x, y]| format!("{:.1} {}", x_of(x.log2()), y_of(scaled(y))))
                .collect();
            let (x, y) = (MARGINS.0 + PLOT.0 + 8.0, MARGINS.1 + 17 * index);
            let key = if self.lines.len() > 1 { format!("M{x} {y}h22") } else { String::new() };
            parts.extend((!key.is_empty()).then(|| label(x + 26.0, y, "start", name)));
            parts.push(format!(
                r#"<path d="M{}{key}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#,
                path.join("L")
            ));
        }
        parts
    }
}

/// The panels, two in a row, as SVG.
pub fn draw(panels: &[Panel]) -> String {
    let place = |(index, panel): (usize, &Panel)| {
        let (x, y) = (PANEL.0 * (index % 2) as f64, PANEL.1 * (index / 2));
        format!("<g transform=\"translate({x} {y})\">\n{}\n</g>", panel.draw().join("\n"))
    };
    svg(
        2.0 * PANEL.0,
        PANEL.1 * panels.len().div_ceil(2),
        &panels.iter().enumerate().map(place).collect::<Vec<_>>(),
    )
}

#[test]
fn a_line_runs_through_its_points() {
    let lines = vec![("all".into(), vec![[4.0, 0.0], [64.0, 2.0], [1024.0, 4.0]])];
    let chart = draw(&[Panel { title: "", x_name: "", is_logarithmic: false, lines }]);
    assert!(chart.contains("M56.0 216L191.0 126L326.0 36") && chart.contains(">1K<"), "{chart}");
}
