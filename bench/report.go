package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
)

// A goal is a target and whether a figure met it. The zero goal is for a figure
// that has no target. A figure that is NaN, for want of data, meets none.
type goal struct {
	text string
	met  bool
}

func atLeast(got, want float64, unit string) goal {
	return goal{fmt.Sprintf("≥ %g%s", want, unit), got >= want}
}

func atMost(got, want float64, unit string) goal {
	return goal{fmt.Sprintf("≤ %g%s", want, unit), got <= want}
}

func between(got, lo, hi float64, unit string) goal {
	return goal{fmt.Sprintf("%g to %g%s", lo, hi, unit), lo <= got && got <= hi}
}

func (g goal) and(h goal) goal { return goal{g.text + ", " + h.text, g.met && h.met} }

// A report writes Markdown and keeps the score.
type report struct {
	out         io.Writer
	met, missed int
}

// say writes a paragraph.
func (r *report) say(format string, args ...any) { fmt.Fprintf(r.out, format+"\n\n", args...) }

// A table is written at its end. If any row has a goal, it gains two columns.
type table struct {
	report  *report
	columns []string
	rows    [][]string
	judged  bool
}

func (r *report) table(columns ...string) *table { return &table{report: r, columns: columns} }

func (t *table) row(g goal, cells ...string) {
	var result string
	switch {
	case g.met:
		result = "met"
		t.report.met++
	case g.text != "":
		result = "**missed**"
		t.report.missed++
	}
	t.judged = t.judged || result != ""
	t.rows = append(t.rows, slices.Concat(cells, []string{g.text, result}))
}

func (t *table) end() {
	head := t.columns
	if t.judged {
		head = slices.Concat(head, []string{"Target", "Result"})
	}
	text := tabwriter.NewWriter(t.report.out, 0, 0, 1, ' ', 0)
	for _, cells := range slices.Concat([][]string{head, slices.Repeat([]string{"---"}, len(head))}, t.rows) {
		fmt.Fprintf(text, "| %s\t|\n", strings.Join(cells[:len(head)], "\t| "))
	}
	fmt.Fprintln(text)
	text.Flush()
}

// figure writes x with the given number of decimals.
func figure(x float64, decimals int, unit string) string {
	return fmt.Sprintf("%.*f%s", decimals, x, unit)
}
