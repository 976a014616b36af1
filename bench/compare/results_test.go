//go:build linux

package main

import (
	"encoding/xml"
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

func TestRatios(t *testing.T) {
	r, err := load(t, `2,allreduce,256,rankmesh,10
2,allreduce,256,rankmesh,900
2,allreduce,256,rankmesh,9
2,allreduce,256,gloo,80
2,allreduce,256,openmpi,5
2,allreduce,256,tcp,1
2,allgather,256,rankmesh,10
2,allgather,256,gloo,20
2,neighbor_alltoall,256,rankmesh,10
`)
	if err != nil {
		t.Fatal(err)
	}
	two := setup{hosts: 2}
	if got := r.speed(cell{two, "allreduce", 256}, "rankmesh"); got != 0.5 {
		t.Errorf("against the best peer: %v, want 0.5", got)
	}
	if mean, cells := r.lead(two, "gloo"); math.Abs(mean-4) > 1e-9 || cells != 2 {
		t.Errorf("against Gloo: %v over %d cells, want 4 over 2", mean, cells)
	}
	tables, plot := r.tables(), r.plot()
	for _, want := range []string{"4.00 (2)", "0.50 (allreduce, 256 B)", "**5.0**"} {
		if !strings.Contains(tables, want) {
			t.Errorf("%q is missing from\n%s", want, tables)
		}
	}
	if err := xml.Unmarshal([]byte(plot), new(struct{})); err != nil || regexp.MustCompile(`NaN|%!`).MatchString(tables+plot) {
		t.Errorf("missing cells spoil the output: %v\n%s\n%s", err, tables, plot)
	}
}

func TestWireLimit(t *testing.T) {
	s, err := parseSetup("4 @ 1Gbit")
	if got := (cell{s, "allreduce", 16 << 20}).wireUsec(); err != nil || math.Round(got) != 201327 {
		t.Errorf("got %v, %v; want 201327", got, err)
	}
}

func TestABadRowIsNamed(t *testing.T) {
	for _, row := range []string{"2,allreduce,256,gloo", "2,allreduce,256,gloo,NaN", "2,<b>,256,gloo,1"} {
		if _, err := load(t, row); err == nil || !strings.Contains(err.Error(), "raw.csv:3") {
			t.Errorf("%q: got %v", row, err)
		}
	}
}
