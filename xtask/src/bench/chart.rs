//! Drawing a table's ratios to its rivals, as marks on a logarithmic scale.

use super::table::Table;
use html_escape::encode_safe as text;

/// In pixels: the scale's start and a factor of 10 on it, the first row's place, and a row's height.
const LEFT: f64 = 190.0;
const DECADE: f64 = 130.0;
const TOP: usize = 66;
const ROW: usize = 18;
/// The powers of 10 at the scale's ends. A ratio beyond one is drawn there.
const ENDS: (i32, i32) = (-3, 1);
/// Each rival has its own shape, for readers who cannot tell the colours apart.
const MARKS: [(&str, &str); 4] = [
    ("#0072b2", "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0 -9 0"),
    ("#d55e00", "m0 -5.5l5.5 5.5l-5.5 5.5l-5.5 -5.5z"),
    ("#009e73", "m0 -5l5 9h-10z"),
    ("#cc79a7", "m-4 -4h8v8h-8z"),
];

fn x_of(ratio: f64) -> f64 {
    LEFT + DECADE * (ratio.log10().clamp(ENDS.0.into(), ENDS.1.into()) - f64::from(ENDS.0))
}

pub fn label(x: f64, y: usize, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{}" text-anchor="{anchor}">{}</text>"#, y + 4, text(words))
}

fn mark(rival: usize, x: f64, y: usize) -> String {
    let (colour, shape) = MARKS[rival % MARKS.len()];
    format!(r#"<path d="M{x:.1} {y}{shape}" fill="{colour}" opacity=".85"/>"#)
}

/// The chart, as SVG.
pub fn draw(title: &str, table: &Table) -> String {
    let (right, bottom) = (x_of(f64::MAX), TOP + ROW * table.rows.len());
    let line = |path: String, colour| format!(r#"<path d="{path}" stroke="{colour}"/>"#);
    let mut parts =
        vec![label(10.0, 16, "start", &format!("{title}. Left of 1, Farside is faster."))];
    for power in ENDS.0..=ENDS.1 {
        let ratio = 10f64.powi(power);
        let (x, colour) = (x_of(ratio), if power == 0 { "#000" } else { "#ccc" });
        parts.push(line(format!("M{x} {}V{}", TOP - ROW / 2, bottom - ROW / 2), colour));
        parts.push(label(x, bottom, "middle", &ratio.to_string()));
    }
    for (row, y) in table.rows.iter().zip((TOP..).step_by(ROW)) {
        parts.extend([
            label(LEFT - 12.0, y, "end", row),
            line(format!("M{LEFT} {y}H{right}"), "#eee"),
        ]);
    }
    for (rival, series) in table.rivals.iter().enumerate() {
        let x = 16.0 + right * rival as f64 / table.rivals.len() as f64;
        parts.extend([mark(rival, x, 38), label(x + 10.0, 38, "start", &series.name)]);
        let places = series.figures.iter().zip((TOP..).step_by(ROW));
        parts.extend(places.filter_map(|(&ratio, y)| Some(mark(rival, x_of(ratio?), y))));
    }
    svg(right + 20.0, bottom + ROW, &parts)
}

/// A whole image of these elements.
pub fn svg(width: f64, height: usize, parts: &[String]) -> String {
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}\n</svg>\n",
        parts.join("\n")
    )
}

#[test]
fn a_mark_is_at_its_ratio_and_a_name_stays_text() {
    let series = |figures: [_; 3]| super::table::Series {
        name: "C / <a&b>".into(),
        figures: figures.into(),
    };
    let (times, rivals) = (series([None; 3]), vec![series([Some(0.1), None, Some(1e-9)])]);
    let chart = draw(
        "",
        &Table {
            rows: ["p", "g", "lock"].map(Into::into).into(),
            times,
            forms: Vec::new(),
            rivals,
        },
    );
    assert!(chart.contains(r#"x="450" y="124" text-anchor="middle">0.1<"#), "{chart}");
    assert!(
        chart.contains("M450.0 66m") && chart.contains("M190.0 102m") && !chart.contains(" 84m")
    );
    assert!(chart.contains("&lt;a&amp;b&gt;"));
}
