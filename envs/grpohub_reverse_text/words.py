"""Common English words. Every fifth one is kept for evaluation."""

_WORDS = """
apple arm army aunt baby bag ball banana bank barn basket bath beach bean bear bed bee bell belt
bench berry bike bird black blanket blue board boat bone book boot bottle bowl box boy brain branch
bread brick bridge brother brown brush bucket bus butter button cabin cake camel camera camp candle
candy cap car card carpet carrot castle cat cave chain chair chalk cheese cherry chest chicken child
church circle city clay cliff clock cloth cloud coal coast coat coffee coin cold cook copper corn
cotton cow crab cream crown cup dance dark deer desert desk dinner dish doctor dog doll door dragon
dream dress drum duck dust eagle ear earth egg engine face farm father feather fence field finger
fire fish flag floor flour flower fog food foot forest fork fox friend frog fruit game garden gate
ghost gift girl glass glove goat gold grape grass green hair hammer hand happy harbor hat head heart
hill honey hook horn horse hotel house ice ink iron island jacket jar juice jungle key king kitchen
kite knee knife ladder lake lamb lamp leaf leg lemon letter light lion lock lunch map market meat
metal milk mirror money monkey moon morning mother mountain mouse mouth mud music nail neck needle
nest night noise nose nurse nut oak ocean office oil olive onion orange oven owl page paint palace
pan paper park party path peach pear pen pencil pepper phone piano picture pig pillow pilot pine
pink pipe planet plant plate pocket pond pool potato prince purple queen quiet rabbit radio rain red
rice ring river road robot rock roof room root rope rose sail salad salt sand school sea seed shadow
shark sheep shelf shell ship shirt shoe shop silk silver sister skin sky sleep smile smoke snake
snow soap sock soldier song soup spider spoon spring square star station steam steel stick stone
storm story stove straw street string sugar summer sun sword table tail tea teacher tent thread
throat thumb ticket tiger toast tomato tongue tooth towel tower town toy train tree truck tunnel
turtle uncle valley village violin voice wagon wall warm watch water wave whale wheat wheel white
wind window wine wing winter wire wolf wood wool worm yard yellow
""".split()  # noqa: SIM905

WORDS = {
    "train": [word for index, word in enumerate(_WORDS) if index % 5],
    "eval": _WORDS[::5],
}
