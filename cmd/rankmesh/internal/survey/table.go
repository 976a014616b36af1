package survey

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/rankmesh/rankmesh/cmd/rankmesh/internal/bottleneck"
)

// maxCallCell keeps a long label from widening the table. The diagnosis has it in full.
const maxCallCell = 44

// Table shows the report to a person: a row per rank, and the diagnosis last.
func (r *Report) Table() string {
	var b strings.Builder
	speed := r.speed()
	fmt.Fprintf(&b, "job %s, epoch %d\n", escape(r.Job), r.Epoch)
	if len(r.Ranks) > 0 {
		w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
		fmt.Fprintln(w, "RANK\tNAME\tNODE\tADDRESS\tSTATE\tCALL\tAGE\tWAITS FOR\tSENT\tMAX RTT\tCOMPUTE/COMM/WAIT\tLINKS")
		for i := range r.Ranks {
			fmt.Fprintln(w, strings.Join(r.Ranks[i].row(speed.shares(&r.Ranks[i])), "\t"))
		}
		_ = w.Flush() // a Builder does not fail
	}
	b.WriteString("\n" + r.drivers() + r.fallbacks())
	unanswered := r.where(func(k *Rank) bool { return k.Error != "" && !r.Finished })
	for _, k := range unanswered[:min(len(unanswered), maxNames)] {
		fmt.Fprintf(&b, "%s: %s\n", who(k), escape(k.Error))
	}
	if r.Note != "" {
		fmt.Fprintln(&b, escape(r.Note))
	}
	for _, line := range speed.lines() {
		fmt.Fprintln(&b, line)
	}
	diagnosis, _ := r.Diagnose()
	return b.String() + diagnosis + "\n"
}

func (r *Rank) row(shares *bottleneck.Shares) []string {
	var number, call, elapsed, awaited, sent, roundTrip, division string
	if r.Number >= 0 {
		number = strconv.Itoa(r.Number)
	}
	if c := r.shown(); c != nil {
		call, elapsed, awaited = callName(c), formatDuration(age(c)), numbers(c.GetWaitingFor())
	} else if recent := r.Status.GetRecent(); len(recent) > 0 {
		call = "after " + callName(recent[len(recent)-1])
	}
	if text := []rune(call); len(text) > maxCallCell {
		call = string(text[:maxCallCell-1]) + "…"
	}
	var bytes uint64
	var slowest time.Duration
	for _, l := range r.Status.GetLinks() {
		bytes += l.GetSentBytes()
		slowest = max(slowest, l.GetRoundTrip().AsDuration())
	}
	if r.Status != nil {
		sent = formatBytes(bytes)
	}
	if slowest > 0 {
		roundTrip = formatDuration(slowest)
	}
	if shares != nil {
		division = percent(shares.Computing) + "/" + percent(shares.Communicating) + "/" + percent(shares.Waiting)
	}
	cells := []string{number, r.Name, r.Node, r.Address, r.State(), call, elapsed, awaited, sent, roundTrip, division, r.transports()}
	for i, cell := range cells {
		cells[i] = cmp.Or(escape(cell), "-")
	}
	return cells
}
