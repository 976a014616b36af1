//go:build linux

package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
)

// A setup is a number of hosts, with one rank each, and what each may send.
type setup struct {
	hosts int
	mbit  int // per second; 0 if the links are not shaped
}

var setupSyntax = regexp.MustCompile(`^(\d{1,3})(?:@([1-9]\d{0,5})([mg])bit)?$`)

func parseSetup(text string) (setup, error) {
	m := setupSyntax.FindStringSubmatch(strings.ToLower(strings.Join(strings.Fields(text), "")))
	var s setup
	if m != nil {
		s.hosts, _ = strconv.Atoi(m[1])
		s.mbit, _ = strconv.Atoi(m[2])
		if m[3] == "g" {
			s.mbit *= 1000
		}
	}
	if s.hosts < 2 || s.hosts > 32 {
		return s, fmt.Errorf("%q is not 2 to 32 hosts with an optional speed, such as 4, 4@1gbit or 2@500mbit", text)
	}
	return s, nil
}

// String is the form that parseSetup reads.
func (s setup) String() string {
	if s.mbit == 0 {
		return strconv.Itoa(s.hosts)
	}
	return fmt.Sprintf("%d@%s", s.hosts, s.rate())
}

// rate is the speed in the words of testhosts.
func (s setup) rate() string {
	if s.mbit == 0 {
		return "none"
	}
	return fmt.Sprintf("%dmbit", s.mbit)
}

func (s setup) title() string {
	if s.mbit == 0 {
		return fmt.Sprintf("%d hosts, unshaped", s.hosts)
	}
	return fmt.Sprintf("%d hosts at %g Gbit/s", s.hosts, float64(s.mbit)/1000)
}

// A cell is one point of the grid.
type cell struct {
	setup
	op    string
	bytes int
}

// wireUsec is the time in which the busiest host can send its share, with no
// headers at all. It is 0 if the links are not shaped.
func (c cell) wireUsec() float64 {
	if c.mbit == 0 {
		return 0
	}
	n, sent := float64(c.hosts), float64(c.bytes)
	switch c.op {
	case "allreduce":
		sent *= 2 * (n - 1) / n
	case "allgather":
		sent *= (n - 1) / n
	case "alltoallv":
		most := 0
		for source := range c.hosts {
			elements := 0
			for dest := range c.hosts {
				if dest != source {
					elements += timing.Skewed(c.bytes/4, c.hosts, source, dest)
				}
			}
			most = max(most, elements)
		}
		sent = float64(4 * most)
	}
	return sent * 8 / float64(c.mbit)
}
