//go:build linux

package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
	"github.com/rankmesh/rankmesh/internal/settings"
)

// raw.csv begins with formatLine. Other lines that begin with # describe the machine.
const (
	formatLine = "# rankmesh compare, format 1"
	heading    = "hosts,op,bytes,library,usec"
)

// results are the runs of each library in each cell. Lists are in order of first appearance.
type results struct {
	notes  []string
	setups []setup
	cells  []cell
	runs   map[cell]map[string][]float64
}

func appendNew[T comparable](list []T, v T) []T {
	if slices.Contains(list, v) {
		return list
	}
	return append(list, v)
}

func (r *results) load(file string) error {
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	lines := strings.Split(string(text), "\n")
	if settings.Trim(lines[0]) != formatLine {
		return fmt.Errorf("%s does not begin with %q; give a raw.csv that this command wrote", file, formatLine)
	}
	for i, line := range lines {
		line = settings.Trim(line)
		if line == "" || line == heading || line == formatLine {
			continue
		}
		if note, ok := strings.CutPrefix(line, "#"); ok {
			r.notes = appendNew(r.notes, strings.TrimSpace(note))
		} else if err := r.add(strings.Split(line, ",")); err != nil {
			return fmt.Errorf("%s:%d: %w", file, i+1, err)
		}
	}
	return nil
}

func (r *results) add(fields []string) error {
	if len(fields) != 5 {
		return fmt.Errorf("want the fields %s", heading)
	}
	s, setupErr := parseSetup(fields[0])
	bytes, bytesErr := settings.Bytes(fields[2])
	usec, usecErr := strconv.ParseFloat(strings.TrimSpace(fields[4]), 64)
	if !(usec > 0) || math.IsInf(usec, 0) {
		usecErr = fmt.Errorf("%q is not a time", fields[4])
	}
	err := errors.Join(setupErr, bytesErr, usecErr, choose("op", fields[1:2], allOps), choose("library", fields[3:4], allLibraries))
	if err != nil {
		return err
	}
	c, library := cell{s, fields[1], bytes}, fields[3]
	if r.runs == nil {
		r.runs = map[cell]map[string][]float64{}
	}
	if r.runs[c] == nil {
		r.runs[c] = map[string][]float64{}
	}
	r.runs[c][library] = append(r.runs[c][library], usec)
	r.setups, r.cells = appendNew(r.setups, s), appendNew(r.cells, c)
	return nil
}

// usec returns the median of a library's runs, or NaN if it has none. NaN
// carries through the ratios, and is shown as a gap.
func (r *results) usec(c cell, library string) float64 {
	if runs := r.runs[c][library]; len(runs) > 0 {
		return timing.Median(runs)
	}
	return math.NaN()
}

// speed returns how many times as fast as the cell's best peer a library is.
func (r *results) speed(c cell, library string) float64 {
	best := math.NaN()
	for peer := range r.runs[c] {
		if usec := r.usec(c, peer); isPeer(peer) && (math.IsNaN(best) || usec < best) {
			best = usec
		}
	}
	return best / r.usec(c, library)
}

// lead returns the geometric mean of how many times as fast as a library
// rankmesh is, over the cells that both have.
func (r *results) lead(s setup, library string) (mean float64, cells int) {
	sum := 0.0
	for _, c := range r.cellsOf(s) {
		if ratio := r.usec(c, library) / r.usec(c, "rankmesh"); !math.IsNaN(ratio) {
			sum += math.Log(ratio)
			cells++
		}
	}
	return math.Exp(sum / float64(cells)), cells
}

// cellsOf returns a setup's cells by collective and size.
func (r *results) cellsOf(s setup) []cell {
	cells := slices.DeleteFunc(slices.Clone(r.cells), func(c cell) bool { return c.setup != s })
	slices.SortFunc(cells, func(a, b cell) int {
		if a.op != b.op {
			return slices.Index(allOps, a.op) - slices.Index(allOps, b.op)
		}
		return a.bytes - b.bytes
	})
	return cells
}

// librariesOf returns the libraries that have a run in any of the cells.
func (r *results) librariesOf(cells []cell) []string {
	return slices.DeleteFunc(slices.Clone(allLibraries), func(library string) bool {
		return !slices.ContainsFunc(cells, func(c cell) bool { return len(r.runs[c][library]) > 0 })
	})
}
