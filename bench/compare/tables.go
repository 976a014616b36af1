//go:build linux

package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

const (
	gap = "–"
	// No cell should be shown to have less than this share of its best peer's speed.
	leastSpeed = 0.85
)

func (r *results) tables() string {
	var b strings.Builder
	for _, note := range r.notes {
		b.WriteString(note + ".\n\n")
	}
	b.WriteString("Times are microseconds per call, as geometric means of the runs. A ratio is how many times as fast rankmesh is, " +
		"with its 95% interval. A cell is won only if the intervals against all peers lie above 1, and lost if one lies below.\n")
	for _, g := range r.grids {
		fmt.Fprintf(&b, "\n### %s\n\n%v\n%v%s", g.title, r.cellTable(g), r.meanTable(g), r.tally(g))
	}
	return b.String()
}

// references returns what a grid's cells show a ratio for.
func (r *results) references(cells []cell) (references []string) {
	if slices.ContainsFunc(cells, func(c cell) bool { return r.best(c) != "" }) {
		references = append(references, bestPeer)
	}
	for _, library := range []string{release, plain, loopback, wire} {
		if r.speed(library, cells...).cells > 0 {
			references = append(references, library)
		}
	}
	return references
}

func (r *results) cellTable(g *grid) *testbed.Table {
	cells := r.cellsOf(g)
	libraries, references := r.librariesOf(cells), r.references(cells)
	head := []string{"collective", "size"}
	for _, library := range libraries {
		head = append(head, titles[library])
	}
	for _, reference := range references {
		if head = append(head, "vs "+titles[reference]); reference == bestPeer {
			head = append(head, "outcome")
		}
	}
	t := testbed.NewTable(head...)
	for _, c := range cells {
		row := []string{c.op, timing.FormatBytes(c.bytes)}
		for _, library := range libraries {
			row = append(row, microseconds(r.usec(c, library)))
		}
		for _, reference := range references {
			if row = append(row, r.speed(reference, c).String()); reference == bestPeer {
				row = append(row, r.outcome(c))
			}
		}
		t.Add(row...)
	}
	return t
}

// meanTable has a row for each of the grid's goals, and one over all cells for each other library.
func (r *results) meanTable(g *grid) *testbed.Table {
	cells, rows := r.cellsOf(g), slices.Clone(g.goals)
	for _, library := range r.librariesOf(cells) {
		whole := func(o goal) bool { return o == goal{"", 0, anySize, library, o.speed} }
		if library != rankmesh && !slices.ContainsFunc(rows, whole) {
			rows = append(rows, goal{to: anySize, versus: library})
		}
	}
	t := testbed.NewTable("geometric mean of", "cells", "against", "speed", "goal")
	for _, o := range rows {
		q := r.speed(o.versus, slices.DeleteFunc(slices.Clone(cells), func(c cell) bool { return !o.covers(c) })...)
		if q.cells > 0 {
			t.Add(o.scope(), fmt.Sprint(q.cells), titles[o.versus], q.String(), o.verdict(q))
		}
	}
	return t
}

func (g goal) scope() string {
	op := cmp.Or(g.op, "all")
	switch g.from {
	case 0:
		return op
	case g.to:
		return op + " at " + timing.FormatBytes(g.from)
	}
	return op + " from " + timing.FormatBytes(g.from)
}

func (g goal) verdict(q ratio) string {
	word := undecided
	switch {
	case g.speed == 0:
		return gap
	case q.low >= g.speed:
		word = "met"
	case q.high < g.speed:
		word = "missed"
	}
	return fmt.Sprintf("%.3g: %s", g.speed, word)
}

func (r *results) tally(g *grid) string {
	count := map[string]int{}
	var far []string
	for _, c := range r.cellsOf(g) {
		count[r.outcome(c)]++
		if r.speed(bestPeer, c).high < leastSpeed {
			far = append(far, c.String())
		}
	}
	if count[won]+count[undecided]+count[lost] == 0 {
		return ""
	}
	return fmt.Sprintf("\nCells: %d won, %d undecided, %d lost. Shown to be below %v of the best peer: %s.\n",
		count[won], count[undecided], count[lost], leastSpeed, cmp.Or(strings.Join(far, ", "), "none"))
}

func microseconds(v float64) string {
	switch {
	case math.IsNaN(v):
		return gap
	case v < 10:
		return fmt.Sprintf("%.2f", v)
	case v < 100:
		return fmt.Sprintf("%.1f", v)
	}
	text := fmt.Sprintf("%.0f", v)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
