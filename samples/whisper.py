"""Exports Whisper, and transcribes speech with it.

Usage: `python samples/whisper.py [speech.wav]`. Without a file, espeak-ng speaks a sentence.
"""

import subprocess
import sys

import penlight

folder = penlight.export("openai/whisper-tiny", "out/whisper")

speech = sys.argv[1] if len(sys.argv) > 1 else "out/speech.wav"
if len(sys.argv) == 1:
    subprocess.run(["espeak-ng", "-s140", "-w", speech, "Good evening. Thank you very much for the book."], check=True)

answer = penlight.load_folder(folder)(speech, timestamps=True)
print("Language:", answer.language)
for start, end, text in answer.segments:
    print(f"{start:6.2f} to {end:6.2f} s: {text}")
