package bench

import (
	"fmt"
	"io"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
)

// A Printer writes results as they come, so it cannot size columns to fit them.
type Printer struct {
	Out         io.Writer
	CSV, Memory bool
	// Named adds the algorithm to the CSV form, to tell several apart.
	Named  bool
	headed bool
}

// Print writes one result. The CSV form has no heading.
func (p *Printer) Print(r Result) {
	const row = "%-18s %5v %10s  %-22s %12s %11s %11s%s\n"
	extra := ""
	if p.CSV {
		if p.Named {
			extra = "," + r.Used
		}
		if p.Memory {
			extra += fmt.Sprint(",", r.ExtraBytes)
		}
		fmt.Fprintf(p.Out, "%v,%d,%d,%.2f%s\n", r.Kind, r.Ranks, r.Bytes, r.Usec, extra)
		return
	}
	if !p.headed {
		p.headed = true
		if p.Memory {
			extra = "  extra MiB"
		}
		fmt.Fprintf(p.Out, row, "collective", "ranks", "size", "algorithm", "time µs", "algbw GB/s", "busbw GB/s", extra)
	}
	if p.Memory {
		extra = fmt.Sprintf(" %10.1f", float64(r.ExtraBytes)/(1<<20))
	}
	fmt.Fprintf(p.Out, row, r.Kind, r.Ranks, timing.FormatBytes(r.Bytes), r.Used,
		fmt.Sprintf("%.2f", r.Usec), fmt.Sprintf("%.3f", r.AlgBW), fmt.Sprintf("%.3f", r.BusBW), extra)
}
