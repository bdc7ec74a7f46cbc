package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/weir/weir"
)

// staleAfter is the age at which a replica's report is worth a remark.
const staleAfter seconds = 5

func writeJSON(w io.Writer, s *snapshot) error {
	data, err := json.Marshal(s)
	if err == nil {
		_, err = fmt.Fprintln(w, escape(string(data)))
	}
	return err
}

// escape spells what is not printable as JSON does. encoding/json itself lets
// some control characters through.
func escape(text string) string {
	var b strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}

func writeText(w io.Writer, s *snapshot) error {
	var p page
	for _, k := range s.Keys {
		p.key(&k)
		p.WriteByte('\n')
	}
	_, err := io.WriteString(w, p.String())
	return err
}

// A page is a snapshot for people: a heading for each key, and a row a fact.
type page struct{ strings.Builder }

func (p *page) row(label, value string) { fmt.Fprintf(p, "  %-9s %s\n", label, escape(value)) }

func (p *page) key(k *keyStatus) {
	fmt.Fprintln(p, show(k.Key))
	var oldest seconds
	for _, r := range k.Replicas {
		oldest = max(oldest, r.Age)
	}
	replicas := strconv.Itoa(len(k.Replicas))
	if oldest >= staleAfter {
		replicas += fmt.Sprintf(" (one was last heard %v ago)", oldest)
	}
	p.row("replicas", replicas)
	p.row("waiting", strconv.Itoa(k.Waiting))
	if k.Rate != nil {
		p.row("sending", fmt.Sprintf("%.1f/s", *k.Rate))
	}
	if k.Pause > 0 {
		p.row("paused", fmt.Sprintf("%v left", k.Pause))
	}
	p.row("breaker", k.Circuit.String())
	for _, l := range k.Limits {
		var scope string
		if l.Scope != "key" {
			scope = " (" + strings.Replace(l.Scope, ".", " ", 1) + ")"
		}
		p.row("limit", fmt.Sprintf("%s, %.0f used%s", l.Limit, l.Used, scope))
	}
	for _, part := range k.Partitions {
		p.partition(&part)
	}
}

func (p *page) partition(s *partitionStatus) {
	var scope string
	if s.Partition != "" {
		scope = " (partition " + show(s.Partition) + ")"
	}
	if s.Circuit.State != weir.CircuitClosed {
		p.row("breaker", s.Circuit.String()+", after refusals"+scope)
	}
	if s.Hold > 0 {
		p.row("hold", fmt.Sprintf("%v left%s", s.Hold, scope))
	}
	if s.Pace > 0 {
		p.row("pace", fmt.Sprintf("%.2f/s%s", s.Pace, scope))
	}
	for _, b := range s.Budgets {
		var name string
		if b.Name != "" {
			name = show(b.Name) + ": "
		}
		p.row("budget", fmt.Sprintf("%s%.0f of %.0f %s left, reset in %v%s", name, b.Remaining, b.Limit, show(b.Unit), b.Reset, scope))
	}
}

func (c circuitStatus) String() string {
	if c.State == weir.CircuitOpen {
		return fmt.Sprintf("open, next probe in %v", c.ProbeIn)
	}
	return strings.ReplaceAll(string(c.State), "_", " ")
}

func (s seconds) String() string {
	d := time.Duration(s*1000) * time.Millisecond
	if d > time.Second {
		d = d.Round(time.Second)
	}
	return d.String()
}
