package doctest

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// A block is the Go code between two fences.
type block struct {
	file string
	line int // of the code's first line
	code string
}

var fence = regexp.MustCompile("^[ \t]*(```+|~~~+)[ \t]*([^`\\s]*)[^`]*$")

// extract returns the Go blocks of a Markdown page.
func extract(file, page string) ([]block, error) {
	var (
		blocks  []block
		current block
		opening string // the fence that is open, if any
		isGo    bool
	)
	for i, line := range strings.Split(page, "\n") {
		switch m := fence.FindStringSubmatch(line); {
		case m != nil && opening == "":
			opening, isGo = m[1], strings.EqualFold(m[2], "go") || strings.EqualFold(m[2], "golang")
			current = block{file: file, line: i + 2}
		case m != nil && m[2] == "" && strings.HasPrefix(m[1], opening):
			if opening = ""; isGo {
				blocks = append(blocks, current)
			}
		default:
			current.code += line + "\n"
		}
	}
	if opening != "" {
		return nil, fmt.Errorf("%s:%d: %w", file, current.line-1, errUnclosed)
	}
	return blocks, nil
}

var errUnclosed = errors.New("the fence is never closed")
