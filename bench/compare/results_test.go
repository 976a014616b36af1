//go:build linux

package main

import (
	"encoding/xml"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func load(t *testing.T, rows string) (*results, error) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "raw.csv")
	if err := os.WriteFile(file, []byte("\ufeff"+formatLine+"\r\n"+heading+"\r\n"+rows), 0o644); err != nil {
		t.Fatal(err)
	}
	r := new(results)
	return r, r.load(file)
}

// rows gives a library's times in a cell, run by run.
func rows(cell, library string, times ...float64) (text string) {
	for i, usec := range times {
		text += fmt.Sprintf("%s,%s,%d,%v\n", cell, library, i+1, usec)
	}
	return text
}

func TestACellIsWonOnlyWhenItsIntervalsSaySo(t *testing.T) {
	const c = "2,allreduce,256"
	ours := rows(c, rankmesh, 10, 20, 40) // the machine slows down
	for want, theirs := range map[string]string{
		won:       rows(c, openMPI, 11, 22.1, 43.9) + rows(c, bareTCP, 1, 1, 1),
		lost:      rows(c, openMPI, 9, 18.1, 35.9) + rows(c, gloo, 100, 200, 400),
		undecided: rows(c, openMPI, 11, 22.1, 43.9) + rows(c, gloo, 9, 60, 200),
		gap:       rows(c, release, 20, 40, 80),
	} {
		r, err := load(t, ours+theirs)
		if err != nil {
			t.Fatal(err)
		}
		if got := r.outcome(r.cells[0]); got != want {
			t.Errorf("got %q, want %q for\n%s", got, want, theirs)
		}
	}
	if r, err := load(t, ours+rows(c, openMPI, 1000)); err != nil || r.outcome(r.cells[0]) != undecided {
		t.Errorf("a single pair decides a cell, or %v", err)
	}
}

func TestMeansAndIntervals(t *testing.T) {
	r, err := load(t, rows("2,allreduce,256", rankmesh, 10, 10, 10)+rows("2,allreduce,256", gloo, 40, 80, 160)+rows("2,allreduce,256", openMPI, 5, 5, 5)+
		rows("2,allgather,256", rankmesh, 10, 10, 10, 10)+rows("2,allgather,256", gloo, 10, 20, 40, 9000)+
		rows("2,neighbor_alltoall,256", rankmesh, 10)+rows("tls,allreduce,1M", rankmesh, 10)+rows("3@1gbit,allreduce,16M", rankmesh, 192e3, 192e3))
	if err != nil {
		t.Fatal(err)
	}
	// The whole runs give 2, 4 and 8, and Student's t for 2 degrees of freedom is 4.303.
	margin := math.Pow(2, 4.303/math.Sqrt(3))
	if q := r.speed(gloo, r.cellsOf(r.grids[0])...); q.cells != 2 || math.Abs(q.mean-4) > 1e-9 || math.Abs(q.high/4/margin-1) > 1e-3 || math.Abs(q.low/4*margin-1) > 1e-3 {
		t.Errorf("against Gloo: %v over %d cells, want 4 times or divided by %.2f over 2", q, q.cells, margin)
	}
	tables, plot := r.tables(), r.plot()
	for _, want := range []string{"1.2: missed", "1 lost", "best peer: allreduce of 256 B.", "0.932 (0.932–0.932)"} {
		if !strings.Contains(tables, want) {
			t.Errorf("%q is missing from\n%s", want, tables)
		}
	}
	if err := xml.Unmarshal([]byte(plot), new(struct{})); err != nil || regexp.MustCompile(`NaN|%!`).MatchString(tables+plot) {
		t.Errorf("missing cells spoil the output: %v\n%s\n%s", err, tables, plot)
	}
}

func TestWireLimit(t *testing.T) {
	g, err := findGrid("4 @ 1Gbit")
	if got := (cell{g, "allreduce", 16 << 20}).wireUsec(); err != nil || math.Round(got) != 201327 {
		t.Errorf("got %v, %v; want 201327", got, err)
	}
}

func TestABadRowIsNamed(t *testing.T) {
	for _, row := range []string{"2,allreduce,256,gloo,1", "2,allreduce,256,gloo,1,NaN", "2,<b>,256,gloo,1,1", "moon,allreduce,256,gloo,1,1"} {
		if _, err := load(t, row); err == nil || !strings.Contains(err.Error(), "raw.csv:3") {
			t.Errorf("%q: got %v", row, err)
		}
	}
}
