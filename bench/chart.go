package main

import (
	"bytes"
	"fmt"
	"image/color"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

const (
	chartWidth, chartHeight vg.Length = 620, 330
	barWidth                vg.Length = 9
	legendHeight            vg.Length = 24
)

var (
	chartFont = font.Font{Typeface: "Liberation", Variant: "Sans", Size: 10}

	// barColors go with untold. They stay apart for colour-blind readers.
	barColors = []color.Color{
		color.RGBA{0x00, 0x72, 0xb2, 0xff}, color.RGBA{0xe6, 0x9f, 0x00, 0xff},
		color.RGBA{0x80, 0x80, 0x80, 0xff}, color.RGBA{0xcc, 0x79, 0xa7, 0xff},
	}
)

// drawChart draws the scores of untold against mysteries, in the format that
// the file's extension names. Its white ground keeps it readable on any page.
func drawChart(file string, scores [][]score) error {
	image, err := draw.NewFormattedCanvas(chartWidth, chartHeight, strings.ToLower(strings.TrimPrefix(filepath.Ext(file), ".")))
	if err != nil {
		return fmt.Errorf("drawing %s: %w", file, err)
	}
	used, err := panel("Capacity used (more is better)", scores, func(s score) float64 { return s.used })
	if err != nil {
		return err
	}
	refused, err := panel("Requests refused with 429 (fewer is better)", scores, func(s score) float64 { return s.refused })
	if err != nil {
		return err
	}
	var servers []string
	for _, m := range slices.Backward(mysteries) {
		servers = append(servers, strings.Replace(m.name, ", ", ",\n", 1))
	}
	used.NominalY(servers...)
	refused.NominalY(slices.Repeat([]string{" \n "}, len(servers))...) // as tall, so that the rows line up

	page := draw.New(image)
	page.SetColor(color.White)
	page.Fill(page.Path())
	page = draw.Crop(page, 10, -10, 6, -8)
	drawLegend(page)
	page = draw.Crop(page, 0, 0, legendHeight, 0)
	const split = 0.55 * chartWidth
	used.Draw(draw.Crop(page, 0, split-page.Max.X, 0, 0))
	refused.Draw(draw.Crop(page, split, 0, 0, 0))

	var out bytes.Buffer
	if _, err := image.WriteTo(&out); err != nil {
		return err
	}
	// An SVG only names its font. Few readers have this one, and these are as wide.
	portable := bytes.ReplaceAll(out.Bytes(), []byte("font-family:Liberation Sans"), []byte("font-family:Arial,Helvetica,sans-serif"))
	return os.WriteFile(file, portable, 0o644)
}

// panel plots one percentage, as a group of labelled bars for each server.
func panel(title string, scores [][]score, pick func(score) float64) (*plot.Plot, error) {
	p := plot.New()
	p.Title.Text, p.Title.Padding, p.Title.TextStyle.Font = title, 8, font.From(chartFont, 12)
	p.Y.Tick.Label.Font = chartFont
	p.HideX()
	for i, byServer := range scores {
		var values plotter.Values
		var marks plotter.XYLabels
		for _, s := range slices.Backward(byServer) {
			marks.XYs = append(marks.XYs, plotter.XY{X: pick(s), Y: float64(len(values))})
			marks.Labels = append(marks.Labels, figure(pick(s), 1, "%"))
			values = append(values, pick(s))
		}
		bars, err := plotter.NewBarChart(values, barWidth)
		if err != nil {
			return nil, err
		}
		bars.Horizontal, bars.Color, bars.LineStyle.Width = true, barColors[i], 0
		bars.Offset = barWidth * (vg.Length(len(scores)-1)/2 - vg.Length(i))
		labels, err := plotter.NewLabels(marks)
		if err != nil {
			return nil, err
		}
		labels.Offset = vg.Point{X: 3, Y: bars.Offset}
		for j := range labels.TextStyle {
			labels.TextStyle[j] = chartText(8)
		}
		p.Add(bars, labels)
	}
	p.X.Min, p.X.Max = 0, 100
	return p, nil
}

// drawLegend names the colours along the bottom of the page.
func drawLegend(page draw.Canvas) {
	style := chartText(11)
	at := vg.Point{X: page.Min.X + chartWidth/5, Y: page.Min.Y + legendHeight/2}
	for i, c := range untold {
		page.DrawGlyphNoClip(draw.GlyphStyle{Color: barColors[i], Radius: 6, Shape: draw.BoxGlyph{}}, at)
		page.FillText(style, at.Add(vg.Point{X: 10}), c.name)
		at.X += style.Width(c.name) + 36
	}
}

func chartText(size vg.Length) text.Style {
	return text.Style{Color: color.Black, Font: font.From(chartFont, size), YAlign: draw.YCenter, Handler: plot.DefaultTextHandler}
}
