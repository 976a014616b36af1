//go:build linux

package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

// The shaper lets a burst of 256 KiB through at any speed, so the wire limits
// only calls that send far more.
const shapedFromBytes = 1 << 20

func (r *results) tables() string {
	var b strings.Builder
	for _, note := range r.notes {
		b.WriteString(note + ".\n\n")
	}
	b.WriteString("How many times as fast rankmesh is, as a geometric mean (over so many cells):\n\n")
	b.WriteString(r.summary().String())
	b.WriteString("\nTimes below are microseconds per call, the median of the runs. The fastest library is in bold; " +
		"bare TCP is no library. \"vs best peer\" is above 1 where rankmesh is faster. " +
		"\"Spread\" is the range of rankmesh's runs over their median.\n")
	for _, s := range r.setups {
		fmt.Fprintf(&b, "\n### %s\n\n%v", s.title(), r.table(s))
	}
	return b.String()
}

func (r *results) summary() *testbed.Table {
	others := slices.DeleteFunc(r.librariesOf(r.cells), func(l string) bool { return l == "rankmesh" })
	head := []string{""}
	for _, library := range others {
		head = append(head, "vs "+titles[library])
	}
	t := testbed.NewTable(append(head, "worst cell vs best peer")...)
	for _, s := range r.setups {
		row := []string{s.title()}
		for _, library := range others {
			mean, cells := r.lead(s, library)
			row = append(row, figure("%.2f"+fmt.Sprintf(" (%d)", cells), mean))
		}
		worst, where := math.Inf(1), gap
		for _, c := range r.cellsOf(s) {
			if speed := r.speed(c, "rankmesh"); speed < worst {
				worst, where = speed, fmt.Sprintf("%.2f (%s, %s)", speed, c.op, timing.FormatBytes(c.bytes))
			}
		}
		t.Add(append(row, where)...)
	}
	return t
}

func (r *results) table(s setup) *testbed.Table {
	cells := r.cellsOf(s)
	libraries := r.librariesOf(cells)
	head := []string{"collective", "size"}
	for _, library := range libraries {
		head = append(head, titles[library])
	}
	head = append(head, "vs best peer", "spread")
	if s.mbit > 0 {
		head = append(head, "of the wire's limit")
	}
	t := testbed.NewTable(head...)
	for _, c := range cells {
		row := []string{c.op, timing.FormatBytes(c.bytes)}
		ours := r.speed(c, "rankmesh")
		for _, library := range libraries {
			text := microseconds(r.usec(c, library))
			if library == "rankmesh" && ours >= 1 || isPeer(library) && ours < 1 && r.speed(c, library) == 1 {
				text = "**" + text + "**"
			}
			row = append(row, text)
		}
		row = append(row, figure("%.2f", ours), r.spread(c))
		switch {
		case s.mbit == 0:
		case c.bytes < shapedFromBytes:
			row = append(row, gap)
		default:
			row = append(row, figure("%.1f%%", 100*c.wireUsec()/r.usec(c, "rankmesh")))
		}
		t.Add(row...)
	}
	return t
}

func (r *results) spread(c cell) string {
	runs := r.runs[c]["rankmesh"]
	if len(runs) < 2 {
		return gap
	}
	return figure("%.0f%%", 100*(slices.Max(runs)-slices.Min(runs))/timing.Median(runs))
}

const gap = "–"

func figure(format string, v float64) string {
	if math.IsNaN(v) {
		return gap
	}
	return fmt.Sprintf(format, v)
}

func microseconds(v float64) string {
	if math.IsNaN(v) || v < 100 {
		return figure("%.1f", v)
	}
	text := fmt.Sprintf("%.0f", v)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
